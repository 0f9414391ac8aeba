package text

import (
	"fmt"
	"path/filepath"
	"runtime"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// Count returns a number and its noun, as in "1 dead letter" and "1,200 dead letters".
func Count(n int, noun string) string {
	return humanize.Comma(int64(n)) + " " + english.PluralWord(n, noun, "")
}

// Duration returns d in its largest unit, as in "45s" and "3h".
func Duration(d time.Duration) string {
	switch d = d.Abs(); {
	case d >= 48*time.Hour:
		return fmt.Sprintf("%dd", d/(24*time.Hour))
	case d >= 2*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	case d >= 2*time.Minute:
		return fmt.Sprintf("%dm", d/time.Minute)
	}
	return fmt.Sprintf("%ds", d/time.Second)
}

// FormatPreciseDuration is [Duration] with milliseconds for short ones, as in "4.2ms" and "1.25s".
func FormatPreciseDuration(d time.Duration) string {
	switch {
	case d >= 10*time.Second:
		return Duration(d.Round(time.Second))
	case d >= time.Second:
		return d.Round(10 * time.Millisecond).String()
	}
	return humanize.FtoaWithDigits(d.Round(100*time.Microsecond).Seconds()*1000+0.01, 1) + "ms"
}

// GetCallSite returns the file and line of a call on the stack, counted as by [runtime.Caller].
func GetCallSite(skip int) string {
	_, file, line, _ := runtime.Caller(skip + 1)
	return fmt.Sprintf("%s/%s:%d", filepath.Base(filepath.Dir(file)), filepath.Base(file), line)
}
