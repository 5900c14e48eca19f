site_name: fedtypes
site_description: Typed federated computations in NumPy, and a fast, reproducible simulator for them.

nav:
  - Overview: index.md
  - Start:
      - Tutorial: tutorial.md
      - csv-tutorial.md
      - comparing.md
      - coming-from-flower.md
      - coming-from-tff.md
  - Language:
      - language.md
      - intrinsics.md
      - numpy.md
      - checker.md
      - analysis.md
      - errors.md
  - Learning:
      - models.md
      - Other frameworks: frameworks.md
      - lora.md
      - algorithms.md
      - privacy.md
      - robustness.md
      - asynchronous.md
      - decentralized.md
      - extending.md
  - Simulation:
      - data.md
      - experiments.md
      - programs.md
      - scaling.md
      - gpu.md
      - profiling.md
  - Results:
      - performance.md
      - reproduction.md
      - shakespeare.md
  - architecture.md
  - API reference:
      - ft: api/fedtypes.md
      - ft.ops: api/ops.md
      - ft.learning: api/learning.md
      - ft.algorithms: api/algorithms.md
      - ft.simulation: api/simulation.md
      - ft.program: api/program.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

watch: [fedtypes]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:  # Builders describe the keywords that `**options` stands for.
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docs/api/signatures.py]
            filters: ["!^_"]
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true
