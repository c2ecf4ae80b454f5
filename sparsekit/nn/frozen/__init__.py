"""What a frozen layer has beyond a converted one: a flat weight, and no writes."""
