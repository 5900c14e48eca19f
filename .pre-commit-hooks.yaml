# The check imports your code, so it runs in your own environment, where fedtypes must be installed.
- id: fedtypes-check
  name: fedtypes check
  description: Checks the types, traffic and privacy rules of federated computations.
  entry: fedtypes check --strict
  args: [.]
  language: system
  files: (\.py|\.lock|pyproject\.toml)$
  pass_filenames: false
