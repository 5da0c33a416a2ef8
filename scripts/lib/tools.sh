# shellcheck shell=bash
# Gets the programs that the scripts need. Source it from the top of the repository.
#
# Servers are unpacked into a cache folder and not installed: that takes no rights, and starts no service.

if ((EUID == 0)); then
    # As root we run PostgreSQL as nobody, who cannot enter root's home.
    cache=${PGSQUEAL_CACHE:-/var/cache/pgsqueal}
else
    cache=${PGSQUEAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pgsqueal}
fi
umask 022
unpacked=$cache/system
export PATH=$PATH:/usr/sbin:$unpacked/usr/bin:$unpacked/usr/sbin

fail() {
    echo "error: $*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

# Says what is about to be fetched, and asks first on a terminal.
announce() {
    local answer=y
    echo "Getting $*." >&2
    if [[ -t 0 ]]; then read -rp "Go on? [Y/n] " answer; fi
    [[ ${answer:-y} == [Yy]* ]] || fail "stopped; nothing was fetched"
    mkdir -p "$cache"
}

use_unpacked_libraries() {
    local folder
    for folder in "$unpacked"/{,usr/}lib/*-linux-*{,/pulseaudio}; do
        if [[ -d $folder && :${LD_LIBRARY_PATH:-}: != *:$folder:* ]]; then
            export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
        fi
    done
}
use_unpacked_libraries

# unpack PACKAGE...: from the system's packages into the cache, with the dependencies that the system lacks.
unpack() {
    announce "$* from the system's packages, unpacked into $unpacked"
    local state=$cache/apt file
    local apt=(apt-get -qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Debug::NoLocking=1)
    mkdir -p "$state"/{lists,archives}/partial
    # One unreachable source must not stop us; a package that is then missing does.
    "${apt[@]}" update >/dev/null || true
    "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$@" >/dev/null
    for file in "$state"/archives/*.deb; do dpkg-deb --extract "$file" "$unpacked"; done
    rm -r "$state/archives"
    use_unpacked_libraries
}

# need_tool PACKAGE CHECK...: installs a package that works only in its proper place, unless CHECK succeeds.
need_tool() {
    local package=$1 as_root=()
    shift
    if "$@" &>/dev/null; then return; fi
    have apt-get || fail "install $package, which this needs"
    announce "$package, installed from the system's packages"
    if ((EUID != 0)); then
        as_root=(sudo)
        sudo true || fail "have an administrator run: apt-get install $package"
    fi
    "${as_root[@]}" apt-get -qq update || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends "$package" >/dev/null
}

# pip_into FOLDER REQUIREMENTS: installs a requirements file, unless the folder has exactly that already.
pip_into() {
    if cmp -s "$2" "$1/requirements.txt"; then return; fi
    need_tool python3-pip python3 -m pip --version
    announce "the Python packages of $2 into $1"
    rm -rf "$1"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --target "$1" --requirement "$2"
    cp "$2" "$1/requirements.txt"
}

# npm_into FOLDER: installs its lock file, unless that is done.
npm_into() {
    need_tool nodejs have node
    if [[ $1/node_modules/.package-lock.json -nt $1/package-lock.json ]]; then return; fi
    need_tool npm have npm
    announce "the Node packages of $1"
    npm ci --silent --ignore-scripts --no-audit --no-fund --prefix "$1"
}

# from_conda NAME=VERSION: sets $conda_bin to the programs of a version that distributions do not carry.
from_conda() {
    local prefix=$cache/${1/=/-}
    conda_bin=$prefix/bin
    if [[ -e $prefix/complete ]]; then return; fi
    announce "$1 from conda-forge into $prefix"
    rm -rf "$prefix"
    if have micromamba; then
        micromamba create --quiet --yes --root-prefix "$cache/conda" --prefix "$prefix" --channel conda-forge "$1" >/dev/null
    else
        pip_into "$cache/rattler" scripts/lib/requirements.txt
        PYTHONPATH=$cache/rattler python3 scripts/lib/conda_install.py "$1" "$prefix" "$cache/conda"
    fi
    touch "$prefix/complete"
}

# need_server PROGRAM DEBIAN_PACKAGE CONDA_PACKAGE: puts a program on PATH.
need_server() {
    if have "$1"; then return; fi
    if have apt-get; then
        unpack "$2"
    else
        from_conda "$3"
        PATH=$PATH:$conda_bin
    fi
}

# Prints the bin folder of the newest PostgreSQL here whose major version matches a glob.
find_postgres() {
    local initdb found=
    for initdb in "$(command -v initdb)" {"$unpacked",}/usr/{lib/postgresql/,pgsql-}*/bin/initdb; do
        if [[ -x $initdb && $("$initdb" --version) == "initdb (PostgreSQL) "$1.* ]]; then found=${initdb%/*}; fi
    done
    echo "$found"
}

need_postgres() {
    local supported='@(1[4-9]|[2-9][0-9])'
    export PG_BIN=${PG_BIN:-$(find_postgres "$supported")}
    if [[ -z $PG_BIN ]] && have apt-get; then
        unpack postgresql
        PG_BIN=$(find_postgres "$supported")
    fi
    if [[ -z $PG_BIN ]]; then
        need_postgres_18
        PG_BIN=$PG18_BIN
    fi
}

need_postgres_18() {
    export PG18_BIN=${PG18_BIN:-$(find_postgres 18)}
    if [[ -n $PG18_BIN ]]; then return; fi
    if have apt-cache && [[ $(apt-cache policy postgresql-18) == *"Candidate: 18"* ]]; then
        unpack postgresql-18
        PG18_BIN=$(find_postgres 18)
    else
        from_conda postgresql=18
        PG18_BIN=$conda_bin
    fi
}

need_redis() {
    if [[ -z ${REDIS_SERVER:-} ]]; then need_server redis-server redis-server redis-server; fi
    export REDIS_SERVER=${REDIS_SERVER:-redis-server}
    need_server redis-cli redis-tools redis-server
}

need_chromium() {
    if have chromium; then return; fi
    have apt-get || fail "install chromium, which the status page's test needs"
    unpack chromium fonts-dejavu-core
    # The package's own launcher and font list hold fixed paths.
    echo "<fontconfig><dir>$unpacked/usr/share/fonts</dir></fontconfig>" >"$unpacked/fonts.conf"
    cat >"$unpacked/usr/bin/chromium" <<LAUNCHER
#!/bin/sh
FONTCONFIG_FILE='$unpacked/fonts.conf' exec '$unpacked/usr/lib/chromium/chromium' "\$@"
LAUNCHER
}
