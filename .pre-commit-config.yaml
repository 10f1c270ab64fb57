default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint-and-types
        name: ruff and mypy
        entry: python .ci/check.py lint types
        language: python
        pass_filenames: false
        stages: [pre-commit]
      - id: tests
        name: pytest
        entry: python .ci/check.py tests
        language: python
        pass_filenames: false
        stages: [pre-push]
