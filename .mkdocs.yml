site_name: trio-agent
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - guarantees.md
  - Building agents:
      - tools.md
      - schemas.md
      - agents.md
      - streaming.md
      - people.md
      - cancellation.md
      - durable.md
      - testing.md
      - providers.md
      - requests.md
      - clouds.md
      - protocols.md
      - history.md
      - teams.md
      - hooks.md
      - looking-back.md
      - toolsets.md
      - workspace.md
      - mcp.md
  - Running them:
      - stores.md
      - temporal.md
      - web.md
      - asyncio.md
      - opentelemetry.md
      - cli.md
  - Reference:
      - reference.md
      - limits.md
      - format.md
      - performance.md
      - porting.md
      - phaseo.md
  - Project:
      - architecture.md
      - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            extensions: [griffe_public_redundant_aliases]
            show_signature_annotations: true
            inherited_members: true
            filters: ["!^_", "!^compiled$"]
