// Package interop runs Millbus against other projects' schemas and clients. It is a module of its own, so that programs do not depend on them.
package interop

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/shopspring/decimal"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	category struct {
		Name     string     `json:"name"`
		Children []category `json:"children"`
		Parent   *category  `json:"parent,omitempty"`
	}
	audit struct {
		At time.Time `json:"at"`
	}
	catalog struct {
		audit
		Root   category         `json:"root"`
		Price  decimal.Decimal  `json:"price"`
		Count  int64            `json:"count,string"`
		Stock  map[string]int32 `json:"stock"`
		Cover  []byte           `json:"cover"`
		Odd    bool             `json:"$ref"`
		Hidden int              `json:"-"`
	}
)

func (catalog) MessageType() string { return "Shop/Catalog~ {v2}" }

func TestAsyncAPIDocumentIsValidAndDescribesTheBodies(t *testing.T) {
	w := testharness.OnStore(t, testenv.Postgres)
	s := w.Service()
	bus.Route[catalog](s, w.Broker.Name("topics"), bus.TopicKey("catalog.changed"))
	bus.RouteToQueue[testharness.FollowUpEvent](s, w.Queue)
	w.Listen(s, bus.Listener{BindTopic: map[string][]string{w.Broker.Name("topics"): {"catalog.#"}}}).Handle(testharness.Record)
	w.Start(s)
	own := testenv.Must(admin.ReadTopology(t.Context(), s.Admin()).MarshalAsyncAPI())
	discovered := testenv.Must(admin.Discover(t.Context(), admin.Servers{DB: (*store.DB)(s.DB), Log: w.Logs.Logger()}))
	assert.JSONEq(t, string(own), string(testenv.Must(admin.ReadTopology(t.Context(), discovered...).MarshalAsyncAPI())))

	compiler, document := jsonschema.NewCompiler(), testenv.Must(jsonschema.UnmarshalJSON(bytes.NewReader(own))).(map[string]any)
	compiler.DefaultDraft(jsonschema.Draft7)
	official := compiler.MustCompile(filepath.Join(testenv.RequireEnv(t, servers.BinVariable), "node_modules/@asyncapi/specs/schemas/3.0.0-without-$id.json"))
	require.NoError(t, official.Validate(document))
	require.Error(t, official.Validate(map[string]any{"asyncapi": "3.0.0", "info": document["info"], "operations": map[string]any{"a": map[string]any{}}}))
	assert.Len(t, document["operations"], 4)

	require.NoError(t, compiler.AddResource("asyncapi.json", document))
	key := regexp.MustCompile(`"#/components/messages/(Shop[^"]+)"`).FindSubmatch(own)[1]
	payload := compiler.MustCompile("asyncapi.json#/components/messages/" + string(key) + "/payload")
	validate := func(body []byte) error {
		return payload.Validate(testenv.Must(jsonschema.UnmarshalJSON(bytes.NewReader(body))))
	}
	for _, msg := range []catalog{{}, {Root: category{Children: []category{{Parent: &category{}}}}, Stock: map[string]int32{"a": 1}, Cover: []byte("a")}} {
		assert.NoError(t, validate(testenv.Must(json.Marshal(msg))))
	}
	for _, body := range []string{`{"root": {"children": [{"name": 1}]}}`, `{"count": 1}`, `{"at": 1}`, `{"stock": {"a": 1.5}}`} {
		assert.Error(t, validate([]byte(body)), body)
	}
}
