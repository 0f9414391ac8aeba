package postgres_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
)

func Example() {
	db, err := postgres.Open("postgres://localhost/shop") // connects when it is first used
	check(err)
	defer db.Close()
	s := postgres.New(db, store.InSchema("messaging"))
	fmt.Println(s.Migrations()[0].File, strings.Contains(s.Migrations()[0].SQL, `"messaging"."millbus_outbox"`))
	// Output: 001_millbus_init.up.sql true
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
