package testenv

import (
	"log/slog"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"

	"github.com/millbus/millbus/internal/telemetry"
)

// NewTelemetry returns a bus's instruments, which record nothing but what they log.
func NewTelemetry(logger *slog.Logger) *telemetry.Telemetry {
	return Must(telemetry.New(telemetry.Config{
		Log: logger, Propagator: propagation.Baggage{}, Tracers: otel.GetTracerProvider(), Meters: otel.GetMeterProvider(),
	}))
}
