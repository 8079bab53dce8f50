import { quote } from '../util/text';
import type * as wire from '../wire/config';
import { validateOverrides } from './http-filters';
import { validateRouteMatch } from './matchers';
import type { Route, RouteConfiguration, VirtualHost } from './model/routes';
import { validateAction } from './route-action';
import type { Validation } from './validation';

export function validateRouteConfiguration(
  message: wire.RouteConfiguration,
  check: Validation,
): RouteConfiguration {
  return {
    name: message.name,
    virtualHosts: check.each('virtual_hosts', message.virtualHosts, host =>
      validateVirtualHost(host, check),
    ),
    ignorePort: message.ignorePortInHostMatching,
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

function validateVirtualHost(message: wire.VirtualHost, check: Validation): VirtualHost {
  const routes = check.each('routes', message.routes, route => validateRoute(route, check));
  return {
    name: message.name,
    domains: check.each('domains', message.domains, domain => validateDomain(domain, check)),
    routes: routes.filter(route => route !== undefined),
    filterOverrides: validateOverrides(message.typedPerFilterConfig, check),
  };
}

function validateDomain(domain: string, check: Validation): string {
  if (!domain) check.reject('', 'is empty');
  if (domain.includes('*') && !domain.startsWith('*') && !domain.endsWith('*')) {
    check.reject('', `is ${quote(domain)}, but a wildcard must come first or last`);
  }
  return domain.toLowerCase();
}

/** Undefined for a route that is passed over. */
function validateRoute(message: wire.Route, check: Validation): Route | undefined {
  const wireMatch = message.match ?? check.reject('match', 'is required');
  const match = check.within('match', () => validateRouteMatch(wireMatch, check));
  const action = validateAction(message, check);
  const filterOverrides = validateOverrides(message.typedPerFilterConfig, check);
  return action && { name: message.name, match, action, filterOverrides };
}
