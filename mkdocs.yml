# `make docs` builds this. The site loads nothing from other hosts.
site_name: Shoal
site_dir: build/site
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
hooks: [tools/manual.py]
extra_css: [site.css]
extra_javascript: [site.js]
not_in_nav: /examples/*

theme:
  name: material
  font: false
  icon: {logo: material/fish}
  palette: {primary: teal, accent: deep orange}
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s,:!=\[\]()"/.`-]+' # So that names in code are found.
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # Read the source: importing it would import torch.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - examples.md
  - How to:
      - gpus.md
      - checkpoints.md
      - launching.md
      - clusters.md
      - elastic.md
      - sharding.md
      - text.md
      - transformers.md
      - lightning.md
      - libraries.md
      - migrating.md
      - faults.md
  - Concepts:
      - whole-batch.md
      - data.md
      - files.md
      - glossary.md
  - More control:
      - per-replica.md
      - strategies.md
      - algorithms.md
  - Look up:
      - reference.md
      - performance.md
      - tested.md
      - security.md
      - checkpoint-formats.md
  - Project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
