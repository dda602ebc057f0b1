site_name: latentprog
site_description: Probe what a language model knows about the program it is writing, and how early.
use_directory_urls: false # so that site/index.html also opens as a file
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, src]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-probe.ipynb
      - tutorials/reading-a-horizon.ipynb
      - tutorials/your-own-runs.ipynb
      - tutorials/transformer-lens-and-nnsight.ipynb
      - tutorials/activations-from-elsewhere.ipynb
      - tutorials/algorithmic-equivalence.ipynb
      - tutorials/monitoring-and-steering.ipynb
  - Guides:
      - Runs:
          - runs.md
          - reading-runs.md
          - agents.md
          - labeling.md
          - swebench.md
      - Activations:
          - recording.md
          - store.md
          - servers.md
          - gpus.md
      - Probing:
          - probes.md
          - horizon.md
          - extending.md
          - figures.md
      - Equivalence:
          - equivalence.md
          - corpus.md
          - Results: equivalence-results.md
      - Interventions:
          - interventions.md
          - Results: intervention-results.md
      - A full study:
          - papers.md
          - cluster.md
          - sizing.md
  - Reference:
      - API:
          - reference/index.md
          - reference/trajectories.md
          - reference/agents.md
          - reference/labeling.md
          - reference/recording.md
          - reference/probes.md
          - reference/metrics.md
          - reference/horizon.md
          - reference/equivalence.md
          - reference/interventions.md
          - reference/plots.md
          - reference/cluster.md
          - reference/data.md
      - The project:
          - stored-formats.md
          - benchmarks.md
          - architecture.md
          - contributing.md
          - changelog.md
exclude_docs: /tutorials/*.py
not_in_nav: /examples/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/site_pages.py, scripts/site_reference.py]

theme:
  name: material
  font: false # web fonts would load from another host
  icon:
    logo: material/chart-timeline-variant
  palette:
    primary: blue grey
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
extra_css: [site.css]

markdown_extensions:
  - toc:
      permalink: true
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
