// RBAC in a Listener that is not a server's. A client may go without it, but a gateway never does.
import type * as wire from '../../wire/config';
import type { FilterConfig, HttpFilter } from '../model/routes';
import { FieldError, type Validation } from '../validation';
import { findParser, parseFilter, RBAC, SKIPPED_FILTER } from './http-filters';

/**
 * The filter to put in the chain, or why it cannot be enforced. `parsed` is what the chain's own
 * rules made of it.
 */
export function keepRbac(
  { typedConfig, configDiscovery, isOptional }: wire.HttpFilter,
  parsed: (FilterConfig & Pick<HttpFilter, 'discovery'>) | undefined,
  followsRouter: boolean,
  check: Validation,
): FilterConfig | string {
  if (findParser(`${RBAC}PerRoute`, check) === SKIPPED_FILTER) {
    return 'is listed in `skipFilters`, which cannot waive it on a gateway';
  }
  if (configDiscovery) {
    return parsed?.discovery?.types.includes(RBAC)
      ? parsed
      : 'was left out when a client read the Listener, before there was a gateway';
  }
  if (parsed) return isOptional ? parsed : { ...parsed, config: required(parsed.config) };
  // A gRPC client skips an optional one unread (gRFC A39), so no fault in it may reject the
  // Listener.
  if (followsRouter) return 'follows the router';
  try {
    const read = (): FilterConfig | undefined =>
      parseFilter(typedConfig, 'discovered', false, check);
    return check.within('typed_config', read) ?? 'is skipped';
  } catch (error) {
    if (!(error instanceof FieldError)) throw error;
    return `is invalid: ${error.message}`;
  }
}

const required = (config: unknown): unknown => ({ ...(config as object), waivable: false });
