site_name: external-env
theme: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_root_heading: true, show_source: false, heading_level: 3, show_bases: false }
nav:
  - index.md
  - tutorial.md
  - How to:
      - own-serving-env.md
      - programs.md
      - testing.md
      - training.md
      - diagnosis.md
      - deploying.md
      - server.md
      - logs.md
      - offline.md
      - gate.md
      - migrating.md
      - troubleshooting.md
  - Reference:
      - calls.md
      - command-line.md
      - rllib.md
      - clients.md
      - protocol.md
      - learning.md
      - speed.md
      - api.md
  - For contributors:
      - architecture.md
      - development.md
