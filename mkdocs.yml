site_name: petlens
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Guides: [site.md, epilepsy.md, receptor.md, plan.md, library.md]
  - Commands: [correct.md, regions.md, audit.md, cohorts.md, report.md]
  - Reference: [conventions.md, files.md, checks.md, scanners.md, methods.md, glossary.md, api.md]
  - Evidence: [validation.md, performance.md, limits.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, heading_level: 3}
validation:
  anchors: warn
  omitted_files: warn
