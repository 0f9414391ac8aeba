package sqlite_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/store/sqlite"
)

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "shop.db"))
	check(err)
	defer db.Close()
	s := sqlite.New(db)
	check(s.Migrate(ctx)) // as a bus's Start does
	fmt.Println(s.CheckSchema(ctx))
	// Output: <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
