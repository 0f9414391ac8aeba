# shellcheck shell=bash
# Installs the programs that the tests and the benchmark need. Sourced by the other scripts.
#
# Everything is unpacked under one directory, so nothing needs root and no system service is started.
# That directory is not in $HOME because, under root, the servers run as "nobody".

tools=${MILLBUS_TOOLS:-/var/tmp/millbus-tools-$(id -u)}
mkdir -p "$tools"
[ -O "$tools" ] || { echo "$tools belongs to another user; set MILLBUS_TOOLS" >&2; exit 1; }
chmod a+rx "$tools"

# from_conda PACKAGE VERSION sets $prefix.
from_conda() {
  prefix=$tools/$1-$2
  [ ! -e "$prefix/.installed" ] || return 0
  echo "Installing $1 $2 from conda-forge into $prefix" >&2
  rm -rf "$prefix"
  (umask 022 && micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1=$2" >&2)
  touch "$prefix/.installed"
}

# from_debian PACKAGE... sets $prefix.
from_debian() {
  prefix=$tools/debian-$1
  [ ! -e "$prefix/.installed" ] || return 0
  command -v apt-get >/dev/null || { echo "Cannot install $1: that takes micromamba or a Debian system" >&2; exit 1; }
  echo "Unpacking $* from Debian into $prefix" >&2
  local apt=(apt-get -qq -o "Dir::State::Lists=$tools/apt/lists" -o "Dir::Cache=$tools/apt/cache" -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$prefix"
  mkdir -p "$tools/apt/lists/partial" "$tools/apt/cache/archives/partial" "$prefix/debs"
  "${apt[@]}" update >&2
  local missing
  missing=$("${apt[@]}" --simulate --no-install-recommends install "$@" | awk '/^Inst/ { print $2 }')
  # shellcheck disable=SC2086
  (cd "$prefix/debs" && "${apt[@]}" download "$@" $missing >&2)
  for deb in "$prefix"/debs/*.deb; do dpkg-deb --extract "$deb" "$prefix"; done
  rm -r "$prefix/debs"
  chmod -R a+rX "$prefix"
  touch "$prefix/.installed"
}

# from_npm PACKAGE@VERSION... sets $prefix.
from_npm() {
  prefix=$tools/npm-$(echo "$@" | cksum | cut -d' ' -f1)
  [ ! -e "$prefix/.installed" ] || return 0
  echo "Installing $* from npm into $prefix" >&2
  npm install --silent --ignore-scripts --no-audit --prefix "$prefix" "$@" >&2
  touch "$prefix/.installed"
}

# expose DIRECTORY PROGRAM... puts wrappers for programs of $prefix into $MILLBUS_SERVER_BIN.
expose() {
  local directory=$1 environment="PATH=\"$prefix/bin:$prefix/usr/bin:\$PATH\" ${variables:-}"
  shift
  if [ -d "$prefix/usr" ]; then
    environment+=" LD_LIBRARY_PATH=\"$prefix/usr/lib/$(uname -m)-linux-gnu:$prefix/lib/$(uname -m)-linux-gnu:$prefix/usr/lib/$(uname -m)-linux-gnu/pulseaudio\""
  fi
  for program in "$@"; do
    printf '#!/bin/sh\nexport %s\nexec "%s" %s "$@"\n' "$environment" "$directory/$program" "${arguments:-}" >"$MILLBUS_SERVER_BIN/$program"
    chmod 755 "$MILLBUS_SERVER_BIN/$program"
  done
}

# conda_or_debian VERSION prints the default for a server.
conda_or_debian() { if command -v micromamba >/dev/null; then echo "$1"; else echo debian; fi; }

# install_servers exports MILLBUS_SERVER_BIN. MILLBUS_POSTGRES, MILLBUS_RABBITMQ and MILLBUS_MYSQL each
# pick a version from conda-forge, or "debian" for Debian's package (which for MySQL is MariaDB).
install_servers() {
  local postgres=${MILLBUS_POSTGRES:-$(conda_or_debian 18)}
  local rabbitmq=${MILLBUS_RABBITMQ:-$(conda_or_debian 4.2)}
  local mysql=${MILLBUS_MYSQL:-$(conda_or_debian 9)}
  export MILLBUS_SERVER_BIN=$tools/bin-$postgres-$rabbitmq-$mysql
  [ ! -e "$MILLBUS_SERVER_BIN/.installed" ] || [ "${BASH_SOURCE[0]}" -nt "$MILLBUS_SERVER_BIN/.installed" ] || return 0
  install -d -m 755 "$MILLBUS_SERVER_BIN"

  if [ "$postgres" = debian ]; then
    from_debian "$(apt-cache depends postgresql | awk '/Depends: postgresql-[0-9]/ { print $2 }' | grep . || echo postgresql-15)"
    expose "$(echo "$prefix"/usr/lib/postgresql/*/bin)" initdb postgres pg_basebackup pg_dump pg_restore
  else
    from_conda postgresql "$postgres"
    expose "$prefix/bin" initdb postgres pg_basebackup pg_dump pg_restore
  fi

  if [ "$rabbitmq" = debian ]; then
    from_debian rabbitmq-server erlang-base
    sed -i --follow-symlinks "s#ROOTDIR=/usr#ROOTDIR=$prefix/usr#" "$prefix/usr/bin/erl"
    expose "$(echo "$prefix"/usr/lib/rabbitmq/lib/*/sbin)" rabbitmq-server rabbitmqctl
    expose "$(echo "$prefix"/usr/lib/erlang/erts-*/bin)" epmd
  else
    from_conda rabbitmq-server "$rabbitmq"
    expose "$prefix/lib/rabbitmq/sbin" rabbitmq-server rabbitmqctl
    expose "$prefix/bin" epmd
  fi

  if [ "$mysql" = debian ]; then
    from_debian mariadb-server mariadb-server-core mariadb-client-core
    arguments="--no-defaults --basedir=$prefix/usr" expose "$prefix/usr/sbin" mysqld
    arguments="--no-defaults --basedir=$prefix/usr" expose "$prefix/usr/bin" mariadb-install-db
  else
    from_conda mysql-server "$mysql"
    arguments=--no-defaults expose "$prefix/bin" mysqld
  fi

  from_debian pgbouncer
  expose "$prefix/usr/sbin" pgbouncer
  touch "$MILLBUS_SERVER_BIN/.installed"
}

# install_clients adds what only the tests need to $MILLBUS_SERVER_BIN.
install_clients() {
  from_debian prometheus
  expose "$prefix/usr/bin" promtool
  from_debian nats-server
  expose "$prefix/usr/sbin" nats-server
  from_debian nginx
  expose "$prefix/usr/sbin" nginx
  from_debian python3-celery python3-pika
  local python=/usr/bin
  [ ! -e "$prefix/usr/bin/python3" ] || python=$prefix/usr/bin # unpacked only if the system has none
  variables="PYTHONPATH=$prefix/usr/lib/python3/dist-packages" expose "$python" python3
  from_npm @asyncapi/specs@6.11.1 @nestjs/microservices@12.9.0 amqplib@2.4.6 amqp-connection-manager@5.0.1 cloudevents@10.0.0
  ln -sfn "$prefix/node_modules" "$MILLBUS_SERVER_BIN/node_modules"
  from_debian chromium chromium-common fonts-dejavu-core
  printf '<fontconfig><dir>%s/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>%s/font-cache</cachedir></fontconfig>' "$prefix" "$tools" >"$prefix/fonts.conf"
  variables="FONTCONFIG_FILE=$prefix/fonts.conf" expose "$prefix/usr/lib/chromium" chromium
}
