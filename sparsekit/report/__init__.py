"""What sparsekit tells people: explanations, benchmarks and facts about the machine."""
