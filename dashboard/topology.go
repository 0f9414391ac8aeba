package dashboard

import (
	"cmp"
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/internal/topology"
)

func (d *dashboard) loadTopology(ctx context.Context, v *view) {
	statuses := d.statuses(ctx)
	described := admin.ReadTopology(ctx, v.Services...)
	v.Gaps, v.Graph = described.Gaps, buildGraph(described, statuses)
}

func (d *dashboard) serveAsyncAPI(w http.ResponseWriter, r *http.Request) {
	document, err := admin.ReadTopology(r.Context(), d.services.get(r.Context())...).MarshalAsyncAPI()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Disposition", `attachment; filename="asyncapi.json"`)
	_, _ = w.Write(document)
}

// The columns of the topology's graph.
const (
	publisherColumn = iota
	exchangeColumn
	queueColumn
	consumerColumn
)

func buildGraph(described admin.Topology, statuses []admin.Status) *graph {
	g := &graph{}
	for _, s := range described.Services { // listeners first, since queues set the order of the other columns
		for _, l := range s.Listeners {
			addListener(g, s, l, statuses)
		}
	}
	for _, s := range described.Services {
		addRoutes(g, s)
	}
	for _, queue := range g.columns[queueColumn] {
		if len(queue.targets) == 0 {
			queue.addLine("no known listener", "muted")
		}
	}
	g.layOut(queueColumn)
	return g
}

func addListener(g *graph, s admin.ServiceTopology, l topology.Listener, statuses []admin.Status) {
	queue := g.getNode(queueColumn, "queue", l.Queue)
	g.connect(queue, g.getNode(consumerColumn, "service", s.Name))
	for _, status := range statuses {
		index := slices.IndexFunc(status.Listeners, func(known admin.ListenerStatus) bool { return known.Queue == l.Queue })
		if status.Service == s.Name && index >= 0 {
			addQueueStatus(queue, status.Listeners[index], s.Rates.Handled[l.Queue])
		}
	}
	for _, messageType := range l.Types {
		queue.addLine(shortenType(messageType), "muted").Tooltip = messageType
	}
	for _, binding := range l.Bindings {
		g.connect(getExchange(g, binding), queue)
		if binding.Key != "" {
			queue.addLine("bound by "+binding.Key, "muted")
		}
	}
}

func addQueueStatus(queue *node, status admin.ListenerStatus, rate float64) {
	depth := "depth unknown"
	if status.Queued != nil {
		depth = humanize.Comma(int64(*status.Queued)) + " queued"
	}
	queue.addLine(depth+", "+formatRate(rate), "")
	if count := status.DeadLetters; count != nil && *count > 0 {
		queue.addLine(text.Count(*count, "dead letter"), "bad")
	}
	if state := status.FormatState(); state != "" {
		queue.addLine(state, "bad")
	}
	if status.Replicas != nil && *status.Replicas == 0 {
		queue.addLine("no running replica", "bad")
	}
}

func addRoutes(g *graph, s admin.ServiceTopology) {
	rates := map[*node]map[string]float64{}
	for _, route := range s.Routes {
		var via *node
		if route.Queue == "" {
			via = getExchange(g, route.Binding)
		} else {
			via = g.getNode(exchangeColumn, "direct to queue", route.Queue)
			g.connect(via, g.getNode(queueColumn, "queue", route.Queue))
		}
		g.connect(g.getNode(publisherColumn, "service", s.Name), via)
		if rates[via] == nil {
			rates[via] = map[string]float64{}
		}
		rates[via][route.Type] = s.Rates.Published[route.Type]
	}
	for via, byType := range rates {
		for _, messageType := range slices.Sorted(maps.Keys(byType)) {
			via.addLine(shortenType(messageType)+" "+formatRate(byType[messageType]), "muted").Tooltip = messageType + ", from " + s.Name
		}
	}
}

func getExchange(g *graph, binding topology.Binding) *node {
	return g.getNode(exchangeColumn, cmp.Or(binding.Kind, "fanout")+" exchange", binding.Exchange)
}

// shortenType drops a namespace, unless the rest says little, as in "Order.V2" or "order.placed".
func shortenType(name string) string {
	last := name[strings.LastIndexByte(name, '.')+1:]
	if len(last) <= len("V10") || last == strings.ToLower(last) {
		return name
	}
	return last
}

func formatRate(perSecond float64) string { return humanize.Commaf(math.Round(perSecond*10)/10) + "/s" }
