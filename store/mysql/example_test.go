package mysql_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/mysql"
)

func Example() {
	db, err := mysql.Open("shop:secret@tcp(localhost:3306)/shop") // connects when it is first used
	check(err)
	defer db.Close()
	s := mysql.New(db, store.TablePrefix("bus_"))
	fmt.Println(s.Migrations()[0].File, strings.Contains(s.Migrations()[0].SQL, "`bus_outbox`"))
	// Output: 001_millbus_init.up.sql true
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
