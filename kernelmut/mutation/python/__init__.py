"""The mutator for Triton source, built on LibCST. Only this package and the rules import LibCST."""
