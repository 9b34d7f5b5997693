"""Train networks end to end with LOT, mean, max and attention pooling, on ten data sets."""
