// Package doctest compiles the Go code in the README and the manual, and checks what they refer to.
package doctest

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
)

const root = "../../.."

var goBlock = regexp.MustCompile("(?s)```go\n(.*?)```")

func read(path string) string { return string(testenv.Must(os.ReadFile(path))) }

func pages() []string {
	return append(testenv.Must(filepath.Glob(root+"/docs/*.md")), root+"/README.md")
}

// build compiles a program as if it were in the module, and returns the executable.
func build(t *testing.T, source string) string {
	dir := t.TempDir()
	file, overlay, program := filepath.Join(dir, "main.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "program")
	require.NoError(t, os.WriteFile(file, []byte(source), 0o600))
	require.NoError(t, os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace": {%q: %q}}`, testenv.Must(filepath.Abs("page/main.go")), file), 0o600))
	output, err := exec.Command("go", "build", "-overlay", overlay, "-o", program, "./page").CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

func TestTheREADMEsProgramRuns(t *testing.T) {
	cmd := exec.Command(build(t, goBlock.FindStringSubmatch(read(root + "/README.md"))[1]))
	cmd.Dir = t.TempDir()
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Equal(t, "shipping Emma\n", string(output))
}

// A block of declarations stands as it is. Any other becomes the body of a function.
func TestTheManualsCodeCompiles(t *testing.T) {
	source, blocks := read("testdata/fixtures.go"), 0
	for _, page := range testenv.Must(filepath.Glob(root + "/docs/*.md")) {
		for _, block := range goBlock.FindAllStringSubmatch(read(page), -1) {
			code := fmt.Sprintf("//line %s:1\n%s", filepath.Base(page), block[1])
			if !strings.HasPrefix(block[1], "type ") && !strings.HasPrefix(block[1], "func ") {
				code = "func _() {\n" + code + "_ = err\n}\n"
			}
			source, blocks = source+code, blocks+1
		}
	}
	require.Greater(t, blocks, 10)
	build(t, source)
}

func TestLinksAndNamedTestsExist(t *testing.T) {
	var tests strings.Builder
	require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, "_test.go") {
			tests.WriteString(read(path))
		}
		return err
	}))
	for _, page := range pages() {
		for _, name := range regexp.MustCompile("`((?:Test|Fuzz)[A-Z]\\w+)").FindAllStringSubmatch(read(page), -1) {
			assert.True(t, strings.Contains(tests.String(), "func "+name[1]+"("), "%s names %s", page, name[1])
		}
		prose := regexp.MustCompile("`[^`\n]+`").ReplaceAllString(goBlock.ReplaceAllString(read(page), ""), "code")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`).FindAllStringSubmatch(prose, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, page) && link[2] != "" {
				assert.Contains(t, strings.ReplaceAll(strings.ToLower(read(target)), "-", " "), "# "+strings.ReplaceAll(link[2], "-", " ")+"\n", page)
			}
		}
	}
}

func TestAlertRulesFireAndHaveARunbook(t *testing.T) {
	promtool := filepath.Join(testenv.RequireEnv(t, servers.BinVariable), "promtool")
	output, err := exec.Command(promtool, "test", "rules", "testdata/alerts_test.yml").CombinedOutput()
	require.NoError(t, err, "%s", output)
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(root+"/docs/alerts.yml"), -1) {
		assert.Contains(t, read("testdata/alerts_test.yml"), alert[1])
		assert.Contains(t, read(root+"/docs/runbook.md"), "## "+alert[1])
	}
}
