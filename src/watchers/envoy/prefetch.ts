// Subscribes as Envoy does, to all that its Listeners and Clusters name.
import { WILDCARD } from '../../resources/delivery';
import { CONNECTION_MANAGER } from '../../resources/listener/connection-manager';
import { misfit } from '../../resources/listener/extension-config';
import type { ConfigSource } from '../../resources/model/config-source';
import type { ExtensionConfig } from '../../resources/model/listener';
import type { ScopedRouteConfiguration } from '../../resources/model/routes';
import type { ResourceType } from '../../resources/resource-type';
import { readConfigSource } from '../../resources/transports';
import {
  ClusterType,
  EndpointsType,
  ExtensionConfigType,
  ListenerType,
  RouteConfigurationType,
  ScopedRouteConfigurationType,
  SecretType,
} from '../../resources/types';
import { FieldError, Validation, type ValidationContext } from '../../resources/validation';
import { trimmed } from '../../util/collections';
import { fieldsAt, flagAt, stringAt } from '../../wire/fields';
import { typeNameOf } from '../../wire/scalars';
import type { Change, ResourceState, Subscriber } from '../store/entry';
import type { Resources } from '../store/store';

const GONE = ['RESOURCE_REMOVED', 'RESOURCE_NOT_FOUND', 'RESOURCE_EXPIRED'];

/** It only keeps a subscription open. */
const PASSIVE: Subscriber<unknown> = { changed: () => undefined, isPassive: true };

interface Hold {
  cancel(): void;
}

/**
 * Stays subscribed to all that some resources of one type name, used or not and valid or not. In
 * ADS mode, go-control-plane answers a request only if it names every resource of its type.
 */
export class Prefetch implements Subscriber<unknown> {
  /** The key is the name of the resource that needs them. */
  private readonly holds = new Map<string, Hold[]>();
  /** Follows what discovered connection managers name in turn. */
  private configs: Prefetch | undefined;
  /** How many holds there are on each filter's config. */
  private readonly configHolds = new Map<string, number>();
  private last: { bytes: Buffer; context: ValidationContext; source: ConfigSource } | undefined;

  constructor(
    private readonly type: ResourceType<unknown>,
    private readonly resources: Resources,
  ) {}

  delivered(name: string, bytes: Uint8Array, context: ValidationContext): void {
    this.set(name, referencesOf(this.type, bytes), context);
  }

  changed(change: Change, resource: ResourceState<unknown>): void {
    const { name, error } = resource;
    // The value is read last, since that may decode it.
    if (change === 'update' || (error && !GONE.includes(error.code))) return;
    if (resource.value === undefined) this.release(name);
  }

  private set(name: string, references: Reference[], context: ValidationContext): void {
    const holds = references.flatMap(each => this.hold(each, context) ?? []);
    this.release(name);
    if (holds.length > 0) this.holds.set(name, trimmed(holds));
  }

  private release(name: string): void {
    for (const hold of this.holds.get(name) ?? []) hold.cancel();
    this.holds.delete(name);
  }

  private hold(reference: Reference, context: ValidationContext): Hold | undefined {
    const { type, name, types, next } = reference;
    if (!name || (name === WILDCARD && !next) || !reference.source) return undefined;
    let source: ConfigSource | undefined;
    try {
      source = this.readSource(reference.source, context);
    } catch (error) {
      // There is nowhere to ask. The resource's own validator says why.
      if (error instanceof FieldError) return undefined;
      throw error;
    }
    if (next) return this.holdAll(type, source, next, context);
    if (!types) return this.resources.subscribe(type, name, PASSIVE, source);
    // A config of the wrong type is rejected even before a call needs it.
    const objection = (config: unknown): string | undefined => {
      const problem = misfit(config as ExtensionConfig, { types, optional: true });
      return problem && `typed_config ${problem}`;
    };
    if (this.type !== ListenerType) {
      return this.resources.subscribe(type, name, { changed: () => undefined, objection }, source);
    }
    return this.holdConfig(name, source, objection);
  }

  /** Every cluster of a mesh names the same source for its endpoints. */
  private readSource(bytes: Uint8Array, context: ValidationContext): ConfigSource {
    const { last } = this;
    if (last?.context === context && last.bytes.equals(bytes)) return last.source;
    const source = readConfigSource(bytes, new Validation(context));
    this.last = { bytes: Buffer.from(bytes), context, source };
    return source;
  }

  /** It follows values and not bytes, since the wildcard may have been answered already. */
  private holdAll(
    type: ResourceType<unknown>,
    source: ConfigSource | undefined,
    next: NonNullable<Reference['next']>,
    context: ValidationContext,
  ): Hold {
    const inner = new Prefetch(type, this.resources);
    const changed: Subscriber<unknown>['changed'] = (change, resource) => {
      if (resource.value === undefined) inner.changed(change, resource);
      else inner.set(resource.name, next(resource.value), context);
    };
    const subscription = this.resources.subscribe(type, WILDCARD, { changed }, source);
    for (const resource of subscription.covered()) changed('update', resource);
    return {
      cancel() {
        subscription.cancel();
        for (const name of inner.holds.keys()) inner.release(name);
      },
    };
  }

  private holdConfig(
    name: string,
    source: ConfigSource | undefined,
    objection: Subscriber<unknown>['objection'],
  ): Hold {
    const { resources, configHolds } = this;
    const configs = (this.configs ??= new Prefetch(ExtensionConfigType, resources));
    const subscriber: Subscriber<unknown> = {
      changed: (...change) => configs.changed(...change),
      delivered: (...delivery) => configs.delivered(...delivery),
      objection,
    };
    const subscription = resources.subscribe(ExtensionConfigType, name, subscriber, source);
    configHolds.set(name, (configHolds.get(name) ?? 0) + 1);
    return {
      cancel() {
        subscription.cancel();
        const left = (configHolds.get(name) ?? 1) - 1;
        if (left > 0) return void configHolds.set(name, left);
        configHolds.delete(name);
        configs.release(name);
      },
    };
  }
}

interface Reference {
  readonly type: ResourceType<unknown>;
  readonly name: string;
  /** An encoded ConfigSource. */
  readonly source: Uint8Array | undefined;
  /** For a filter's config, the message names that it may have. */
  readonly types?: readonly string[];
  /** For a wildcard, what each of its values names in turn. */
  readonly next?: (value: unknown) => Reference[];
}

/**
 * What a resource names. It is read from the bytes, by field number, because the validators keep
 * nothing of a resource that they reject.
 */
function referencesOf(type: ResourceType<unknown>, bytes: Uint8Array): Reference[] {
  if (type === ExtensionConfigType) return fromManagers(fieldsAt(bytes, 2));
  if (type === ClusterType) {
    // `transport_socket`, and that of each of `transport_socket_matches`.
    return [
      ...endpointsOf(bytes),
      ...secretsOf([...fieldsAt(bytes, 24), ...fieldsAt(bytes, 43, 3)]),
    ];
  }
  // `filter_chains` and `default_filter_chain`.
  const chains = [...fieldsAt(bytes, 3), ...fieldsAt(bytes, 25)];
  const filters = chains.flatMap(chain => fieldsAt(chain, 3));
  return [
    // `api_listener.api_listener`, and each network filter's `typed_config`.
    ...fromManagers([...fieldsAt(bytes, 19, 1), ...filters.flatMap(filter => fieldsAt(filter, 4))]),
    ...discoveredOf([...filters, ...fieldsAt(bytes, 9)]),
    ...secretsOf(chains.flatMap(chain => fieldsAt(chain, 6))),
  ];
}

/** The routes, scopes and `http_filters` of those `Any`s that are connection managers. */
function fromManagers(anys: readonly Buffer[]): Reference[] {
  return anys
    .filter(any => typeNameOf(stringAt(any, 1)) === CONNECTION_MANAGER)
    .flatMap(any => fieldsAt(any, 2))
    .flatMap(manager => [
      ...routesOf(manager),
      ...scopesOf(manager),
      ...discoveredOf(fieldsAt(manager, 5)),
    ]);
}

/** `rds`: `route_config_name` from `config_source`. */
function routesOf(manager: Uint8Array): Reference[] {
  return fieldsAt(manager, 3).map(rds => ({
    type: RouteConfigurationType,
    name: stringAt(rds, 2),
    source: fieldsAt(rds, 1).at(-1),
  }));
}

/** `scoped_routes`: all of `scoped_rds`, and the routes of each scope that is not `on_demand`. */
function scopesOf(manager: Uint8Array): Reference[] {
  const source = fieldsAt(manager, 31, 3).at(-1);
  const routes = (name: string): Reference => ({ type: RouteConfigurationType, name, source });
  const next = (value: unknown): Reference[] => {
    const scope = value as ScopedRouteConfiguration;
    return typeof scope.routes === 'string' && !scope.onDemand ? [routes(scope.routes)] : [];
  };
  const listed = fieldsAt(manager, 31, 4, 1).filter(scope => !flagAt(scope, 4));
  return [
    ...listed.map(scope => routes(stringAt(scope, 2))),
    ...fieldsAt(manager, 31, 5, 1).map(scopesSource => ({
      type: ScopedRouteConfigurationType,
      name: WILDCARD,
      source: scopesSource,
      next,
    })),
  ];
}

/** An HTTP, network or listener filter's `name`, from `config_discovery.config_source`. */
function discoveredOf(filters: readonly Uint8Array[]): Reference[] {
  return filters.flatMap(filter =>
    fieldsAt(filter, 5, 1).map(source => ({
      type: ExtensionConfigType,
      name: stringAt(filter, 1),
      source,
      types: fieldsAt(filter, 5, 4).map(url => typeNameOf(url.toString())),
    })),
  );
}

/** `eds_cluster_config`: `service_name`, or else the cluster's, from `eds_config`. */
function endpointsOf(cluster: Uint8Array): Reference[] {
  return fieldsAt(cluster, 3).map(eds => ({
    type: EndpointsType,
    name: stringAt(eds, 2) || stringAt(cluster, 1),
    source: fieldsAt(eds, 1).at(-1),
  }));
}

/**
 * The `SdsSecretConfig`s of each transport socket's `common_tls_context`. Only those that come by
 * `ads` or `self`: no other source withholds secrets, so we need not hold keys that nothing uses.
 */
function secretsOf(sockets: readonly Uint8Array[]): Reference[] {
  const isTls = (socket: Uint8Array): boolean =>
    /\.tls\.v3\.(Up|Down)streamTlsContext$/.test(stringAt(socket, 3, 1));
  return sockets
    .filter(isTls)
    .flatMap(socket => fieldsAt(socket, 3, 2, 1))
    .flatMap(common => fieldsAt(common, 6).concat(fieldsAt(common, 7), fieldsAt(common, 8, 2)))
    .filter(config => fieldsAt(config, 2, 3).length + fieldsAt(config, 2, 5).length > 0)
    .map(config => ({
      type: SecretType,
      name: stringAt(config, 1),
      source: fieldsAt(config, 2).at(-1),
    }));
}
