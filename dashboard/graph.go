package dashboard

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/millbus/millbus/internal/text"
)

// Sizes are in pixels, for the graph's monospace font.
const (
	characterWidth = 7.3
	lineHeight     = 17
	nodePadding    = 10
	nodeGap        = 14
	columnGap      = 64
	maxLineBytes   = 48
)

// graph is a drawing whose edges lead from each column to the next.
type graph struct {
	Width, Height int
	columns       [4][]*node
}

type node struct {
	X, Y, Width, Height int
	Lines               []*line

	kind, name       string
	sources, targets []*node
}

type line struct {
	Text, Tooltip, Class string
	Y                    int
}

// getNode adds the node if it is missing.
func (g *graph) getNode(column int, kind, name string) *node {
	if index := slices.IndexFunc(g.columns[column], func(n *node) bool { return n.kind == kind && n.name == name }); index >= 0 {
		return g.columns[column][index]
	}
	n := &node{kind: kind, name: name}
	n.addLine(kind, "kind")
	n.addLine(name, "name").Tooltip = name
	g.columns[column] = append(g.columns[column], n)
	return n
}

func (*graph) connect(from, to *node) {
	if !slices.Contains(from.targets, to) {
		from.targets, to.sources = append(from.targets, to), append(to.sources, from)
	}
}

func (n *node) addLine(content, class string) *line {
	n.Lines = append(n.Lines, &line{Text: text.Printable(text.Truncate(content, maxLineBytes), ""), Class: class, Y: nodePadding + lineHeight*len(n.Lines) + 12})
	n.Height = 2*nodePadding + lineHeight*len(n.Lines)
	return n.Lines[len(n.Lines)-1]
}

func (n *node) getCenter() int { return n.Y + n.Height/2 }

// layOut stacks one column, and then puts the nodes of the others near their neighbours on its side.
func (g *graph) layOut(firstColumn int) {
	for _, nodes := range g.columns {
		width := 0
		for _, n := range nodes {
			for _, l := range n.Lines {
				width = max(width, 2*nodePadding+int(characterWidth*float64(utf8.RuneCountInString(l.Text))))
			}
		}
		for _, n := range nodes {
			n.X, n.Width = g.Width+1, width
		}
		if len(nodes) > 0 {
			g.Width += width + columnGap
		}
	}
	g.Width += 2 - columnGap
	g.placeColumn(firstColumn, func(*node) []*node { return nil })
	for column := firstColumn - 1; column >= 0; column-- {
		g.placeColumn(column, func(n *node) []*node { return n.targets })
	}
	for column := firstColumn + 1; column < len(g.columns); column++ {
		g.placeColumn(column, func(n *node) []*node { return n.sources })
	}
}

// placeColumn puts the nodes that have no neighbour last.
func (g *graph) placeColumn(column int, getNeighbors func(*node) []*node) {
	centers := map[*node]int{}
	for _, n := range g.columns[column] {
		for _, neighbor := range getNeighbors(n) {
			centers[n] += neighbor.getCenter() / len(getNeighbors(n))
		}
	}
	slices.SortStableFunc(g.columns[column], func(a, b *node) int {
		return cmp.Compare(cmp.Or(centers[a], math.MaxInt), cmp.Or(centers[b], math.MaxInt))
	})
	top := 1
	for _, n := range g.columns[column] {
		n.Y = max(top, centers[n]-n.Height/2)
		top, g.Height = n.Y+n.Height+nodeGap, max(g.Height, n.Y+n.Height+1)
	}
}

// ListNodes returns them column by column.
func (g *graph) ListNodes() []*node { return slices.Concat(g.columns[:]...) }

// ListEdges returns an SVG path for each.
func (g *graph) ListEdges() (paths []string) {
	for _, from := range g.ListNodes() {
		for _, to := range from.targets {
			middle := to.X - columnGap/2
			paths = append(paths, fmt.Sprintf("M%d %d C%d %[2]d %[3]d %d %d %[4]d h6", from.X+from.Width, from.getCenter(), middle, to.getCenter(), to.X-7))
		}
	}
	return paths
}
