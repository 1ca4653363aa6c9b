site_name: npu-testkit
site_description: Check PyTorch code for Ascend NPUs against the CPU, with a card or without one.
copyright: BSD-3-Clause. Not affiliated with Huawei.
use_directory_urls: false
watch: [README.md, README.zh-CN.md, CHANGELOG.md, CONTRIBUTING.md, src]

theme:
  name: material
  font: false # nothing is loaded from the network
  icon:
    logo: material/check-decagram
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light colours }

extra:
  generator: false

hooks: [docs/site/hooks.py]
exclude_docs: site/hooks.py
extra_css: [site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight:
      extend_pygments_lang: [{ name: console, lang: bash }] # commands are written without a prompt
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # the source is read, not imported, so the build needs no torch
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - 中文简介: README.zh-CN.md
  - Getting started: getting-started.md
  - Test an operator:
      - TestCase, inputs and cases: testcase.md
      - Compare two values: comparing.md
      - Check against the CPU: parity.md
      - Probes: probes.md
      - Triton kernels: triton.md
      - Record a slow reference: goldens.md
  - Port a model:
      - Find what a card refuses: portability.md
      - Layers, operators and training: models.md
      - Several ranks: distributed.md
  - Run a suite:
      - Move from torch_npu.testing: migrating.md
      - pytest: pytest.md
  - Work without a card:
      - The simulator: simulator.md
      - Streams, graphs and serving: streams.md
      - torch_npu operators: operators.md
  - Reference:
      - API: api.md
      - Measurements: measurements.md
      - Changelog: CHANGELOG.md
  - Contribute:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
