// Package upgrade tests that the current code resumes from the data that earlier releases stored.
//
// Each directory in testdata that is named after a git revision holds what that revision wrote: a dump of
// PostgreSQL and of MySQL, a SQLite file, and for each of them the local transport's file. They come from
//
//	testdata/generate.sh dd80bec
//
// which builds testdata/generate against that revision, runs it on real servers, and dumps the databases with
// pg_dump and testdata/mysqldump. No row is edited afterwards. Every due time is in the past, or about a century ahead,
// as is the expiry of every deduplication record, so the result does not depend on today's date.
//
// To cover another release, run the script with its revision and add an entry to releases in upgrade_test.go.
// To cover another state, extend testdata/generate first, and list the new rows and effects in that entry.
package upgrade
