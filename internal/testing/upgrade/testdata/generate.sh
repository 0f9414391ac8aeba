#!/bin/bash
# Usage: generate.sh REVISION
# Writes the fixtures of a git revision to the directory of that name. It needs MILLBUS_POSTGRES_URL and
# MILLBUS_MYSQL_URL, and psql and pg_dump of the server's version on the PATH.
set -euo pipefail
cd "$(dirname "$0")"
output_directory=$PWD/$1
checkout=$(mktemp -d)
trap 'rm -rf "$checkout"' EXIT
git -C "$(git rev-parse --show-toplevel)" archive "$1" | tar -x -C "$checkout"
cp -r generate mysqldump "$checkout"
cd "$checkout"
go build -trimpath -o generator ./generate
mkdir output
database=millbus_fixture_$$

./generator sqlite:output/sqlite.sqlite3 output/sqlite-queues.sqlite3

psql -q "$MILLBUS_POSTGRES_URL" -c "CREATE DATABASE $database"
url="${MILLBUS_POSTGRES_URL%/*}/$database?sslmode=disable"
./generator "$url" output/postgres-queues.sqlite3
# Session settings and psql's meta-commands differ between server versions.
pg_dump --inserts --no-owner "$url" | grep -Ev '^(--|$|SET |SELECT pg_catalog.set_config|\\)' >output/postgres.sql
psql -q "$MILLBUS_POSTGRES_URL" -c "DROP DATABASE $database"

go run -trimpath ./mysqldump "$MILLBUS_MYSQL_URL" ./generator output/mysql-queues.sqlite3 >output/mysql.sql

mkdir -p "$output_directory"
cp output/* "$output_directory"
