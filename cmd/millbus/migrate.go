package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/dburl"
)

func (a *app) migrateCommand() *cobra.Command {
	var dryRun bool
	apply := a.command("apply", "Apply the migrations that are missing", func(ctx context.Context) error {
		s, missing, err := a.missingMigrations(ctx)
		if err != nil {
			return err
		}
		if dryRun {
			return a.printSQL(missing)
		}
		if err := s.Migrate(ctx); err != nil {
			return err
		}
		return a.result(map[string]int{"applied": len(missing), "version": len(s.Migrations())}, "Applied %d; the schema is up to date", len(missing))
	})
	apply.Flags().BoolVar(&dryRun, "dry-run", false, "print their SQL, and change nothing")

	check := a.command("check", "Exit with 3 if a migration is missing", func(ctx context.Context) error {
		if err := checkFiles(a.databaseURL, a.brokerURL); err != nil {
			return err
		}
		_, missing, err := a.missingMigrations(ctx)
		if err == nil {
			err = a.result(map[string]int{"missing": len(missing)}, "Migrations missing: %d", len(missing))
		}
		if err == nil && len(missing) > 0 {
			return exitError{store.ErrSchemaBehind, needsAttention}
		}
		return err
	})
	return group("migrate", "Apply, check or print Millbus's schema", apply, check, a.sqlCommand())
}

func (a *app) missingMigrations(ctx context.Context) (*store.DB, []store.Migration, error) {
	s, err := a.openStore()
	if err != nil {
		return nil, nil, err
	}
	missing, err := sqldb.Unwrap(s).MissingMigrations(ctx)
	all := s.Migrations()
	return s.DB, all[len(all)-len(missing):], err
}

func (a *app) sqlCommand() *cobra.Command {
	var kind, dir string
	cmd := a.command("sql", "Print every migration, without connecting", func(context.Context) error {
		if kind == "" && a.databaseURL == "" {
			return usageError("say which database with --for or --db")
		}
		if kind != "" {
			a.databaseURL = kind + ":"
		}
		migrations, err := dburl.Migrations(a.databaseURL, a.storeOptions()...)
		if err != nil || dir == "" {
			return errors.Join(err, a.printSQL(migrations))
		}
		err = os.MkdirAll(dir, 0o755)
		for _, m := range migrations {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, m.File), []byte(m.SQL), 0o644))
		}
		return err
	})
	cmd.Flags().StringVar(&kind, "for", "", "postgres, mysql or sqlite; the default is the kind that --db names")
	cmd.Flags().StringVar(&dir, "dir", "", "write them to this directory, as files for goose or golang-migrate")
	_ = cmd.RegisterFlagCompletionFunc("for", cobra.FixedCompletions([]string{"postgres", "mysql", "sqlite"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (a *app) printSQL(migrations []store.Migration) error {
	for _, m := range migrations {
		if _, err := fmt.Fprintf(a.out, "-- %s\n%s", m.File, m.SQL); err != nil {
			return err
		}
	}
	return nil
}
