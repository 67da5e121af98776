site_name: worldmodel-explorer
theme: readthedocs
exclude_docs: "*.py"
nav:
  - Home: index.md
  - Guide: guide.md
  - When a policy is poor: troubleshooting.md
  - Robots and goals: robots.md
  - Environments: environments.md
  - Explorers: explorers.md
  - Reports and exports: sharing.md
  - Time, memory and several machines: scale.md
  - Reference:
      - API: api.md
      - Settings: settings.md
      - Run folder: runs.md
      - Glossary: glossary.md
  - Method: method.md
  - Measurements:
      - Results: results.md
      - Studies: studies.md
      - Speed: speed.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [tasks, planners]
            show_root_heading: true
            show_source: false
            members_order: source
            filters: ["!^_"]
