# shellcheck shell=bash
# Throwaway servers on loopback, in the folder $sandbox. They end with the script, or with $sandbox/stop.

sandbox=$(mktemp -d "${TMPDIR:-/tmp}/pgsqueal-demo.XXXXXX")
chmod 711 "$sandbox"
mkdir "$sandbox/pids"
cat >"$sandbox/stop" <<'STOP'
#!/bin/sh
cd "$(dirname "$0")" || exit
# The newest first, so that the daemon does not miss its servers.
for name in $(ls -t pids); do
    pid=$(cat "pids/$name")
    if [ "$name" = postgres ]; then kill -s INT "$pid"; else kill "$pid"; fi 2>/dev/null
    for _ in $(seq 100); do grep -qs . "/proc/$pid/cmdline" || break; sleep 0.1; done
done
rm -r "$PWD"
STOP
chmod +x "$sandbox/stop"

clean_up() {
    local status=$?
    if ((status == 1)); then tail -n 15 "$sandbox"/*.log >&2 || true; fi
    "$sandbox/stop"
}
trap clean_up EXIT
trap 'exit 130' INT TERM HUP PIPE

# Sets a variable to a port that nothing listens on, below those of outgoing connections.
next_port=$((12000 + RANDOM % 19000))
pick_port() {
    while (: <>"/dev/tcp/127.0.0.1/$next_port") 2>/dev/null; do ((++next_port)); done
    printf -v "$1" %d "$((next_port++))"
}

# background NAME COMMAND...: runs it in the sandbox, with its output in NAME.log.
background() {
    (cd "$sandbox" && exec nohup "${@:2}") </dev/null >>"$sandbox/$1.log" 2>&1 &
    echo $! >"$sandbox/pids/$1"
    disown
}

crash() {
    kill -s KILL "$(<"$sandbox/pids/$1")"
    rm "$sandbox/pids/$1"
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 30))
    until "${@:2}" &>/dev/null; do
        ((SECONDS < deadline)) || fail "waited 30 s in vain until $1"
        sleep 0.02
    done
}

# Exports the PG* variables that lead to it.
start_postgres() {
    local home=$sandbox/postgres as_user=()
    unset "${!PG@}"
    pick_port PGPORT
    PGPASSWORD=$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')
    export PGHOST=127.0.0.1 PGPORT PGUSER=postgres PGDATABASE=postgres PGPASSWORD
    mkdir -m 700 "$home"
    echo "$PGPASSWORD" >"$home/password"
    if ((EUID == 0)); then
        # PostgreSQL refuses to run as root.
        chown -R nobody "$home"
        as_user=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
    fi
    (cd "$home" && "${as_user[@]}" "$1/initdb" data --no-sync --username=postgres --locale=C --encoding=UTF8 \
        --auth=scram-sha-256 --pwfile=password) >"$sandbox/postgres.log" 2>&1 || fail "initdb failed"
    background postgres "${as_user[@]}" "$1/postgres" -D "$home/data" -h "$PGHOST" -k '' "${@:2}"
    await "PostgreSQL is up" "$1/pg_isready"
}

# start_redis NAME PORT: from its last snapshot, if it has one.
start_redis() {
    background "$1" "$REDIS_SERVER" --bind 127.0.0.1 --port "$2" --save '' --dbfilename "$1.rdb"
    await "Redis is up" redis-cli -e -p "$2" DBSIZE
}
