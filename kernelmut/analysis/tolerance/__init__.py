"""What a tolerance lets through, where correct programs outgrow it, and how tight it could be."""
