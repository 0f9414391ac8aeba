// Package check compares what a soak committed with what took effect. It shares no code with Millbus: it
// reads only the tables that the soak's own handlers write, and the bodies of dead letters and stored messages.
package check

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Report counts what was found. Each list holds keys.
type Report struct {
	Committed, Handled, DeadLettered, Keys int

	Lost      []string // committed, with no effect and no dead letter
	Twice     []string // with more than one effect
	Phantom   []string // never committed, yet with an effect or a dead letter
	Late      []string // that took effect after a later event of their key
	BadEchoes []string // whose onward message did not take effect exactly once, under the id recorded

	// Explained counts what the lists leave out, because a promoted replica never received its commit.
	Explained struct{ Lost, Phantom, Late, LostEchoes, PhantomEchoes int }
}

// Err returns nil if the run was clean.
func (r Report) Err() error {
	var errs []error
	for fault, keys := range map[string][]string{
		"lost": r.Lost, "with two effects": r.Twice, "from a transaction that never committed": r.Phantom, "with a wrong onward message": r.BadEchoes,
		"out of order": r.Late,
	} {
		if len(keys) > 0 {
			errs = append(errs, fmt.Errorf("%d %s, such as %v", len(keys), fault, keys[:min(len(keys), 3)]))
		}
	}
	return errors.Join(errs...)
}

// Compare reads the tables sent, effects and echoes. Nothing excuses two effects of one message in the database.
func Compare(db *sql.DB, deadEvents, deadEchoes [][]byte, unreplicated Unreplicated) (r Report, err error) {
	sent, sentErr := load(db, "SELECT k, '' FROM sent")
	effects, effectsErr := load(db, "SELECT k, id FROM effects")
	echoes, echoesErr := load(db, "SELECT k, id FROM echoes")
	dead, deadErr := parseKeys(deadEvents)
	deadEcho, deadEchoErr := parseKeys(deadEchoes)
	inOrder, orderErr := load(db, "SELECT '', k FROM effects ORDER BY seq")
	if err := errors.Join(sentErr, orderErr, effectsErr, echoesErr, deadErr, deadEchoErr); err != nil {
		return r, err
	}
	r.Committed, r.Handled, r.DeadLettered = len(sent), len(effects), len(dead)+len(deadEcho)

	// Later events reuse the numbers of those whose commit was undone.
	late, keyCount := findLate(slices.DeleteFunc(inOrder[""], func(key string) bool { return unreplicated.sent[key] }))
	r.Keys = keyCount
	for _, key := range late {
		classify(key, unreplicated.consumed[key], &r.Explained.Late, &r.Late)
	}
	for key := range sent {
		if len(effects[key]) == 0 && !dead[key] {
			classify(key, unreplicated.unrecoverable[key], &r.Explained.Lost, &r.Lost)
		}
	}
	for key, ids := range effects {
		dead[key] = true // from here on, every key that was seen at all
		switch {
		case len(ids) > 1:
			r.Twice = append(r.Twice, key)
		case !slices.Contains(echoes[key], ids[0]) && !deadEcho[key]:
			classify(key, unreplicated.unrecoverable[ids[0]], &r.Explained.LostEchoes, &r.BadEchoes)
		}
	}
	for key, ids := range echoes {
		for i, id := range ids {
			isDuplicate := slices.Contains(ids[:i], id)
			if isDuplicate || !slices.Contains(effects[key], id) {
				classify(key, !isDuplicate && unreplicated.effectIDs[id], &r.Explained.PhantomEchoes, &r.BadEchoes)
			}
		}
	}
	r.BadEchoes = slices.Compact(slices.Sorted(slices.Values(r.BadEchoes)))
	for key := range dead {
		if len(sent[key]) == 0 {
			classify(key, unreplicated.sent[key], &r.Explained.Phantom, &r.Phantom)
		}
	}
	return r, nil
}

func classify(key string, isExplained bool, explainedCount *int, violations *[]string) {
	if isExplained {
		*explainedCount++
	} else {
		*violations = append(*violations, key)
	}
}

// findLate reads names like "anything@key@number", and also returns how many keys it saw.
func findLate(names []string) (late []string, keys int) {
	highest := map[string]int{}
	for _, name := range names {
		if parts := strings.Split(name, "@"); len(parts) == 3 {
			if number, _ := strconv.Atoi(parts[2]); number > highest[parts[1]] {
				highest[parts[1]] = number
			} else {
				late = append(late, name)
			}
		}
	}
	return late, len(highest)
}

func load(db *sql.DB, query string) (map[string][]string, error) {
	rows, err := db.Query(query)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	values := map[string][]string{}
	for rows.Next() {
		var key, value string
		if err := rows.Scan(&key, &value); err != nil {
			return nil, err
		}
		values[key] = append(values[key], value)
	}
	return values, rows.Err()
}

func parseKeys(bodies [][]byte) (set, error) {
	keys := set{}
	for _, body := range bodies {
		key, err := parseKey(body)
		if err != nil {
			return nil, err
		}
		keys[key] = true
	}
	return keys, nil
}

func parseKey(body []byte) (string, error) {
	var message struct{ Key string }
	err := json.Unmarshal(body, &message)
	return message.Key, err
}
