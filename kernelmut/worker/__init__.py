"""Code that every workflow's workers share. It imports torch and Triton, so the parent never imports it."""
