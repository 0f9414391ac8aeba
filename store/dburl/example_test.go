package dburl_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/store/dburl"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := dburl.Open("sqlite:" + filepath.Join(dir, "shop.db")) // or postgres://…, or mysql://…
	check(err)
	defer db.Close()
	fmt.Println(db.DriverName(), dburl.Store(db).Prepare(context.Background()))
	// Output: sqlite <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
