// Filter configurations that arrive apart from their Listener (ECDS).
import { listSome, quote } from '../../util/text';
import * as wire from '../../wire/config';
import { typeNameOf } from '../../wire/scalars';
import type { ExtensionConfig, ExtensionSource } from '../model/listener';
import type { HttpFilter, RouteConfiguration } from '../model/routes';
import { failingHost } from '../route/route-configuration';
import { validateConfigSource } from '../transports';
import { wrongType } from '../type-url';
import type { Validation } from '../validation';
import { CONNECTION_MANAGER, validateConnectionManager } from './connection-manager';
import {
  filterTypeUrl,
  findParser,
  isHttp,
  NO_OVERRIDES,
  parseFilter,
  ROUTER,
  unsupportedFilter,
} from './http-filters';
import { protectServingChains } from './listener';
import { noteGuard } from './security-settings';

export function validateExtensionConfig(bytes: Uint8Array, check: Validation): ExtensionConfig {
  const { name, typedConfig } = check.decode(wire.core.TypedExtensionConfig, bytes);
  const any = typedConfig ?? check.reject('typed_config', 'is required');
  const isGuard =
    typeNameOf(any.type_url) !== CONNECTION_MANAGER && noteGuard({ name, typedConfig }, check);
  const { value, problem = '' } = check.within('typed_config', () =>
    check.contain(() => validateConfig(name, any, check, isGuard && !check.rules.nacksUnsupported)),
  );
  const { securityId } = check;
  // The last good configuration serves on, unless that would let in callers that this bars.
  if (!securityId) check.rethrow(problem || value?.filter?.unsupported);
  const decoded = value ?? failingManager(name, problem, check);
  const config = securityId ? { ...decoded, securityId } : decoded;
  protectServingChains(config, check);
  return config;
}

/** A filter contains its own problems, so only a connection manager can fail as a whole. */
function failingManager(name: string, problem: string, check: Validation): ExtensionConfig {
  const routes: RouteConfiguration = {
    name,
    virtualHosts: [failingHost(name, ['*'], problem, check)],
    ignorePort: false,
    ignoreCase: false,
    filterOverrides: NO_OVERRIDES,
  };
  const filters = [{ name, type: '', config: undefined, disabled: false, unsupported: problem }];
  return { name, type: CONNECTION_MANAGER, http: { routes, filters, timeoutMs: 0 } };
}

/** An entry of `http_filters` that has `config_discovery`. Undefined if it is skipped. */
export function validateDiscoveredFilter(
  { name, typedConfig, isOptional, disabled }: wire.HttpFilter,
  message: wire.ExtensionConfigSource,
  check: Validation,
): HttpFilter | undefined {
  if (typedConfig) check.reject('config_discovery', 'cannot be set together with typed_config');
  check.name('name', name);
  return check.within('config_discovery', () => {
    const types = validateTypes(message, check);
    const parsers = check.each('type_urls', types, type => findParser(type, check));
    if (parsers.every(parser => !isHttp(parser) || parser?.waived)) {
      if (isOptional || parsers.some(parser => parser?.waived)) return void check.skip('');
      const problem = unsupportedFilter(message.typeUrls[0] ?? '', parsers[0] && 'chain');
      const { problem: unsupported } = check.contain(() => check.refuse('type_urls[0]', problem));
      check.noteFailure(unsupported ?? problem);
      return { name, type: '', config: undefined, disabled, unsupported };
    }
    if (types.includes(CONNECTION_MANAGER)) {
      check.reject('type_urls', 'has the connection manager, which is not an HTTP filter');
    }
    const isRouter = types.includes(ROUTER);
    if (isRouter && types.some(type => type !== ROUTER)) {
      check.reject('type_urls', 'mixes the router, which must be last, with other filters');
    }
    const discovery = validateSource({ name, types, optional: isOptional }, message, check);
    return { name, type: isRouter ? ROUTER : '', config: undefined, disabled, discovery };
  });
}

/** A network filter's `config_discovery`. Undefined unless it may give a connection manager. */
export function validateDiscoveredManager(
  name: string,
  message: wire.ExtensionConfigSource,
  check: Validation,
): ExtensionSource | undefined {
  if (!message.typeUrls.some(url => typeNameOf(url) === CONNECTION_MANAGER)) return undefined;
  check.name('name', name);
  return check.within('config_discovery', () =>
    validateSource({ name, types: [CONNECTION_MANAGER], optional: false }, message, check),
  );
}

/** Why the filter that `wanted` describes cannot take this configuration, if it cannot. */
export function misfit(
  { type, unsupported, filter }: ExtensionConfig,
  wanted: Pick<ExtensionSource, 'types' | 'optional'>,
): string | undefined {
  if (!wanted.types.includes(type)) {
    return wrongType(type, `but the filter's \`type_urls\` allow ${listSome(wanted.types, quote)}`);
  }
  return unsupported && !filter && !wanted.optional
    ? wrongType(type, 'which is not supported and not marked `is_optional`')
    : undefined;
}

function validateTypes({ typeUrls }: wire.ExtensionConfigSource, check: Validation): string[] {
  if (typeUrls.length === 0) check.reject('type_urls', 'needs at least one type');
  return typeUrls.map(typeNameOf);
}

function validateSource(
  wanted: Pick<ExtensionSource, 'name' | 'types' | 'optional'>,
  { configSource, defaultConfig: any, ...message }: wire.ExtensionConfigSource,
  check: Validation,
): ExtensionSource {
  const source = validateConfigSource('config_source', configSource, check);
  const warms = !message.applyDefaultConfigWithoutWarming;
  if (!any && !warms) {
    check.reject('default_config', 'is required with `apply_default_config_without_warming`');
  }
  const defaultConfig = any
    ? check.within('default_config', () => validateConfig(wanted.name, any, check))
    : undefined;
  const problem = defaultConfig && misfit(defaultConfig, wanted);
  if (problem) check.reject('default_config', problem);
  return { ...wanted, source, defaultConfig, warms };
}

/**
 * Whether an unsupported type matters depends on the filter that asks for it: see `misfit`. With
 * `failsClosed` it is accepted as a filter that fails requests, so that it replaces the last one.
 */
function validateConfig(
  name: string,
  any: wire.Any,
  check: Validation,
  failsClosed = false,
): ExtensionConfig {
  if (typeNameOf(any.type_url) === CONNECTION_MANAGER) {
    return { name, type: CONNECTION_MANAGER, http: validateConnectionManager(any.value, check) };
  }
  const type = typeNameOf(filterTypeUrl(any, check));
  const filter = parseFilter(any, 'chain', !failsClosed, check);
  const parser = findParser(type, check);
  return { name, type, filter, ...(!isHttp(parser) && !parser?.waived && { unsupported: true }) };
}
