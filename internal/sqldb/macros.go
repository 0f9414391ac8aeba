package sqldb

// defaultMacros has every phrase that differs between databases, with its expansion in a dialect that does not replace it.
var defaultMacros = map[string]string{
	"{now}":           "", // the database's clock, in microseconds since 1970
	"{locking_read}":  "", // ends a SELECT that must see the rows that an UPDATE would
	"{skip_locked}":   "FOR UPDATE SKIP LOCKED",
	"{for_update}":    "FOR UPDATE",
	"{guard_session}": "", // ends a WHERE clause, and has its transaction use indexes, and end if its process freezes
	"{async_commit}":  "", // ends a WHERE clause, and lets its transaction commit without waiting for the disk

	// These surround an INSERT that skips rows whose key exists.
	"{insert_ignore}":          "INSERT INTO",
	"{on_conflict_do_nothing}": "ON CONFLICT DO NOTHING",

	// This follows an INSERT into a table whose key is (row_key, service), and precedes the assignments for a row that exists.
	"{on_conflict_update}": "ON CONFLICT (row_key, service) DO UPDATE SET",

	// Each follows a table that must be read through that index.
	"{index:primary}":  "",
	"{index:due}":      "",
	"{index:id}":       "",
	"{index:key_hash}": "",
	"{index:queue}":    "",
	"{index:leased}":   "",

	"{unnest_ids}": "",        // a table with the column n, made from an argument such as "[1,2]"
	"{equals_n}":   "= n",     // follows a column that equals n, and whose index must give the order
	"{seq_below}":  "seq < ?", // then bounds seq by an argument, so that the scan of that index ends there

	// These surround the number of a LIMIT whose plan must find the first rows quickly.
	"{limit}":     "LIMIT",
	"{end_limit}": "",
	"{integer}":   "?", // an argument whose type the server cannot infer

	// These surround a subquery that must run once, before the outer query.
	"{in_subquery}":     "IN",
	"{end_in_subquery}": "",
}
