// The settings that decide who is let in, which make up a resource's `securityId`. They are noted
// before they are validated, since a setting that we lack may stop the validation short of them.
// Where it is in doubt a setting counts, so that an update fails closed and is not NACKed.
import type * as wire from '../../wire/config';
import { fieldsAt } from '../../wire/fields';
import { asBuffer, typeNameOf } from '../../wire/scalars';
import type { Validation } from '../validation';
import { filterTypeUrl, findParser, MAY_AUTHORIZE } from './http-filters';

type AnyFilter = Pick<wire.HttpFilter, 'name'> & Partial<wire.HttpFilter>;

/** It finds a type inside a wrapper, such as a TypedStruct or an ExtensionWithMatcher. */
const WRAPPED_GUARD = /\.filters\.(http|network)\.\w{0,40}(auth|rbac)/;
const ROUTE_CONFIG = 4;
const SCOPED_ROUTES = 31;

/** Gives false, and notes nothing, unless the filter may authorize callers. */
export function noteGuard(filter: AnyFilter, check: Validation): boolean {
  const { name, typedConfig, configDiscovery, isOptional, disabled } = filter;
  const any = typedConfig ?? configDiscovery?.defaultConfig;
  const urls = [any?.type_url ?? '', ...(configDiscovery?.typeUrls ?? [])];
  const types = urls.join();
  const config = any ? asBuffer(any.value).toString('latin1') : '';
  const inner = any && check.containAll(() => filterTypeUrl(any, check)).value;
  const isGuard =
    MAY_AUTHORIZE.test(`${name} ${types} ${inner}`) ||
    WRAPPED_GUARD.test(config) ||
    [inner ?? '', ...urls].some(url => findParser(typeNameOf(url), check)?.mayAuthorize);
  if (!isGuard) return false;
  check.noteSecurity(JSON.stringify([name, types, isOptional, disabled]));
  check.noteSecurity(config);
  return true;
}

/** `bytes` are those that `manager` was decoded from. */
export function noteManagerSecurity(
  manager: wire.HttpConnectionManager,
  bytes: Uint8Array,
  check: Validation,
): void {
  const scopes = manager.scopedRoutes?.scopedRouteConfigurationsList?.scopedRouteConfigurations;
  const tables = scopes?.map(scope => scope.routeConfiguration) ?? [manager.routeConfig];
  for (const { domains, requireTls } of tables.flatMap(table => table?.virtualHosts ?? [])) {
    if (requireTls) check.noteSecurity(JSON.stringify([domains, requireTls]));
  }
  const guards = manager.httpFilters.filter(filter => noteGuard(filter, check));
  if (guards.length === 0) return;
  // These decide which address and path a guard is shown.
  check.noteSecurity(
    JSON.stringify([
      manager.useRemoteAddress,
      manager.xffNumTrustedHops,
      manager.normalizePath,
      manager.mergeSlashes,
      manager.pathWithEscapedSlashesAction,
    ]),
  );
  // Routes can override a guard, so any change to them may put a request under other rules.
  for (const field of [ROUTE_CONFIG, SCOPED_ROUTES]) {
    for (const routes of fieldsAt(bytes, field)) check.noteSecurity(routes);
  }
}
