"""Usage: python -m benchmarks.results_page"""

from benchmarks.results_page.page import render

for page, text in render().items():
    page.write_text(text, encoding="utf-8")
