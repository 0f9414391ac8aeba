package bus

import (
	"cmp"
	"context"

	"go.opentelemetry.io/otel/propagation"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/handler"
)

type tenantKey struct{}

// WithTenant returns a context in which Publish, Request and Cancel act for a tenant. They fail in it unless
// [Config.MultiTenant] is set. A handler's context has its message's tenant already.
func WithTenant(ctx context.Context, tenant string) context.Context {
	return context.WithValue(ctx, tenantKey{}, tenant)
}

// TenantOf returns the tenant from [WithTenant], or else that of the message or the batch being handled, or else "".
func TenantOf(ctx context.Context) string {
	if tenant, isSet := ctx.Value(tenantKey{}).(string); isSet {
		return tenant
	}
	if deliveries := handler.Deliveries(ctx); len(deliveries) > 0 {
		return deliveries[0].Tenant
	}
	return ""
}

func (c *core) validateTenant(ctx context.Context) error {
	tenant, isSet := ctx.Value(tenantKey{}).(string)
	if !isSet {
		return nil
	}
	return cmp.Or(
		errorUnless(c.config.MultiTenant, "WithTenant requires Config.MultiTenant, without which tenants share ids and keys"),
		contracts.ValidateName("the tenant given to WithTenant", tenant),
	)
}

// findPublishedTenant returns the tenant of a message that is published in ctx, which a propagator may set.
func (c *core) findPublishedTenant(ctx context.Context) string {
	headers := contracts.Headers{contracts.HeaderTenantID: TenantOf(ctx)}
	c.config.Propagator.Inject(ctx, propagation.MapCarrier(headers))
	return contracts.Envelope{Headers: headers}.Tenant()
}
