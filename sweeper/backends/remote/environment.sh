# Builds sweeper's environment, and with `sweeper.python` that of the runs, and leaves the last one active.
# It is sourced by a script that has set `base`, and has defined `early` to run one of sweeper's programs.
#   build_environments PYTHON_VERSION PROJECT
new_env() {
  uv venv --quiet --no-project --seed --python "$1" "$VIRTUAL_ENV" ||
    uv venv --quiet --no-project --seed --python "${1%.*}" "$VIRTUAL_ENV"  # uv has no build of some patch releases
}
install() { early node-install "$base" "$1" || { [ $? = 3 ] && current=driver; exit 1; }; }

build_environments() {
  export PATH=$base/env/bin:~/.local/bin:$PATH VIRTUAL_ENV=$base/env
  new_env "$1"
  echo "$base/lib" >"$(python -c 'import site; print(site.getsitepackages()[0])')/sweeper.pth"
  mkdir -p "$2"
  cd "$2"
  install "$base"

  if [ -d "$base/project" ]; then
    export PATH=$base/project/env/bin:$PATH VIRTUAL_ENV=$base/project/env UV_PROJECT_ENVIRONMENT=$base/project/env
    new_env "$(cat "$base/project/python")"
    install "$base/project"
  fi
}
