package versioning_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/millbus/millbus/store/sqlite"
	"github.com/millbus/millbus/versioning"
)

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	db, err := sqlite.Open(filepath.Join(dir, "shop.db"))
	check(err)
	defer db.Close()
	db.MustExec("CREATE TABLE books (isbn, price, price_version); INSERT INTO books VALUES ('1', 100, 1)")
	price := versioning.New(sqlite.New(db), versioning.Columns{Table: "books", Key: []string{"isbn"}, Version: "price_version", Values: []string{"price"}})

	tx := db.MustBegin() // a handler's
	defer tx.Rollback()
	fmt.Println(price.Apply(ctx, tx, versioning.Key{"1"}, 3, 300))
	fmt.Println(price.Apply(ctx, tx, versioning.Key{"1"}, 2, 200))
	// Output:
	// applied <nil>
	// stale <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
