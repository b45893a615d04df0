# shellcheck shell=bash
# Sourced by the other scripts. `set_up [EXTRA]` leaves mlxrt installed in $venv.
# It must run on bash 3.2, which macOS ships.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv
unset PYTHONDONTWRITEBYTECODE # or every start would compile transformers anew

die() {
    echo "error: $*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null 2>&1
}

check_machine() {
    case $(uname -s) in
    Linux) ;;
    Darwin)
        [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ] || die "MLX needs Apple silicon"
        local release
        release=$(sw_vers -productVersion)
        [ "${release%%.*}" -ge 14 ] || die "MLX needs macOS 14 or later, and this is $release"
        ;;
    *) die "MLX runs on macOS and Linux only" ;;
    esac
}

# On a Mac, an Intel build of Python runs under Rosetta but cannot install MLX.
is_suitable() {
    "$1" -c 'import platform, sys
is_native = sys.platform != "darwin" or platform.machine() == "arm64"
sys.exit(sys.version_info < (3, 11) or not is_native)' 2>/dev/null
}

find_python() {
    local name
    for name in python3 python3.{14,13,12,11} /opt/homebrew/bin/python3 python; do
        if has "$name" && is_suitable "$name"; then
            command -v "$name"
            return
        fi
    done
    return 1
}

create_venv() {
    local python
    python=$(find_python) || python=
    if has uv; then
        # With no suitable Python on the machine, uv fetches one.
        [ "$(uname -s)" != Darwin ] || python=${python:-cpython-3.12-macos-aarch64-none}
        uv venv --quiet --clear --python "${python:-3.12}" "$venv"
    elif [ -z "$python" ]; then
        die "mlxrt needs Python 3.11 or later: install it or uv (on a Mac, brew install uv)"
    elif ! "$python" -m venv --clear "$venv"; then
        rm -rf "$venv"
        die "$python cannot make a virtual environment: install uv, or apt install python3-venv"
    fi
}

install_package() {
    if has uv; then
        uv pip install --python "$venv/bin/python" --editable "$1"
    else
        "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip
        "$venv/bin/python" -m pip install --disable-pip-version-check --editable "$1"
    fi
}

# An editable install is found through a .pth file. In an iCloud folder that gets marked as hidden,
# and Python then skips it.
link_package() {
    local packages
    for packages in "$venv"/lib/python*/site-packages; do
        [ -e "$packages/mlxrt" ] || ln -sfn "$root/mlxrt" "$packages/mlxrt"
    done
}

# An environment's launchers hold its old path.
has_moved() {
    [ -f "$venv/.installed" ] && [ "$(cut -d ' ' -f 3- "$venv/.installed")" != "$root" ]
}

set_up() {
    local extra=${1:-} stamp wanted
    stamp=$venv/.installed${extra:+-$extra}
    wanted="$(cksum <"$root/pyproject.toml") $root"
    if [ -x "$venv/bin/python" ] && [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then
        link_package
        return
    fi
    # The caller's stdin and stdout belong to mlxrt.
    {
        check_machine
        echo "Installing mlxrt in $venv"
        if has_moved || ! is_suitable "$venv/bin/python"; then
            create_venv
        fi
        (cd "$root" && install_package ".${extra:+[$extra]}") ||
            die "the install failed: see above, then run this again"
    } </dev/null >&2
    link_package
    echo "$wanted" | tee "$venv/.installed" >"$stamp"
}
