# `make docs` copies the pages into docs_dir, and builds the site.
site_name: vocab-extender
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false  # The same relative links then lead to the examples here and in the repository.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

hooks:
  - docs/api_pages.py
exclude_docs: |
  api_pages.py
  __pycache__

validation:
  links:
    anchors: warn
  nav:
    omitted_files: warn

nav:
  - README.md
  - docs/quick-start.md
  - Guides:
      - docs/guides/classifier.md
      - docs/guides/search.md
      - docs/guides/code.md
      - docs/guides/own-tokenizers.md
      - docs/guides/named-tokens.md
      - docs/guides/chat.md
      - docs/guides/compress.md
      - docs/guides/speech.md
      - docs/guides/trim.md
      - docs/guides/plans.md
      - docs/guides/serving.md
      - recipes/README.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/python.md
      - docs/reference/training.md
      - docs/reference/command-line.md
      - docs/reference/tokens.md
      - docs/reference/marks.md
      - docs/reference/models.md
      - docs/reference/runtimes.md
      - docs/reference/reports.md
      - docs/reference/quality.md
      - docs/reference/performance.md
      - docs/reference/glossary.md
  - docs/troubleshooting.md
  - docs/internals.md
  - CHANGELOG.md
