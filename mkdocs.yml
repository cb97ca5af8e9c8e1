site_name: vacua
theme:
  name: material
  font: false
  features: [content.code.copy]
hooks: [docs/mathml.py]
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
validation:
  nav:
    omitted_files: warn
    not_found: warn
  links:
    anchors: warn
nav:
  - Home: index.md
  - Fitting tables:
      - tutorial.md
      - whom-to-contact.md
      - tutorial-pricing.md
      - tutorial-experiments.md
      - command-line.md
      - estimators.md
      - columns.md
      - losses.md
      - time-series.md
      - reasons.md
      - experiments.md
      - method.md
      - multiple-kernels.md
      - scale.md
      - deployment.md
      - model-file.md
      - benchmarks.md
  - The paper:
      - mathematics.md
      - problem.md
      - landscape.md
      - theory.md
      - results.md
      - corrections.md
      - gallery.md
  - api.md
  - architecture.md
