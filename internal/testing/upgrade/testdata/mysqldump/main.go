// Command mysqldump creates a MySQL database, runs a command with its URL as the first argument, prints the
// database as SQL, and drops it. The server packages that the tests use have no client programs.
//
//	mysqldump SERVER_URL COMMAND [ARGUMENT...]
package main

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"strings"

	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/dburl"
)

func main() {
	server, name := testenv.Must(dburl.Open(os.Args[1])), testenv.UniqueName()
	server.MustExec("CREATE DATABASE " + name)
	defer server.MustExec("DROP DATABASE " + name)
	databaseURL := testenv.Must(url.Parse(os.Args[1]))
	databaseURL.Path = "/" + name
	command := exec.Command(os.Args[2], append([]string{databaseURL.String()}, os.Args[3:]...)...)
	command.Stderr = os.Stderr
	testenv.Must(command.Output())

	db := testenv.Must(dburl.Open(databaseURL.String()))
	var tables []string
	panicOnError(db.Select(&tables, "SHOW TABLES"))
	for _, table := range tables {
		printTable(db, table)
	}
}

func printTable(db *sqlx.DB, table string) {
	var definition string
	panicOnError(db.QueryRow("SHOW CREATE TABLE "+table).Scan(&table, &definition))
	fmt.Println(strings.ReplaceAll(definition, " COLLATE=utf8mb4_0900_ai_ci", "") + ";") // MariaDB lacks this default
	rows := testenv.Must(db.Queryx("SELECT * FROM " + table))
	for rows.Next() {
		var literals []string
		for _, value := range testenv.Must(rows.SliceScan()) {
			switch value.(type) {
			case nil:
				literals = append(literals, "NULL")
			case []byte:
				literals = append(literals, fmt.Sprintf("X'%x'", value))
			default:
				literals = append(literals, fmt.Sprint(value))
			}
		}
		fmt.Printf("INSERT INTO %s VALUES (%s);\n", table, strings.Join(literals, ", "))
	}
	panicOnError(rows.Err())
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}
