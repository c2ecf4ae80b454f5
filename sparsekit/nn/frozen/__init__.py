"""What a frozen layer has beyond a converted one: a flat weight, its operators, and no writes."""
