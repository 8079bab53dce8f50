// Completes a Listener with the configurations that it leaves to ECDS.
import { misfit } from '../../resources/listener/extension-config';
import type { ExtensionConfig, ExtensionSource } from '../../resources/model/listener';
import type { HttpFilter, Listener } from '../../resources/model/routes';
import { ExtensionConfigType, ListenerType } from '../../resources/types';
import type { Environment } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscriber, Subscription } from '../store/entry';
import type { DependencyOwner } from './dependency';

/** A Listener, the reason that there is none, or undefined while it is on its way. */
type Found = Listener | XdsError | undefined;

/** Each filter's configuration or the reason that it has none, by name. */
type Configs = ReadonlyMap<string, ExtensionConfig | XdsError>;

/** One kind of gap in a Listener. */
interface Gaps {
  find(listener: Listener): readonly ExtensionSource[];
  fill(listener: Listener, configs: Configs): Listener | XdsError;
}

/** A Listener that is ready for requests: the runtime has loaded, and its filters have their configs. */
export class ReadyListener {
  private readonly subscription: Subscription<Listener>;
  private readonly runtimeWait: { cancel(): void } | undefined;
  /** Unset until a Listener leaves something to ECDS. */
  private stages: readonly Completion[] | undefined;

  constructor(
    name: string,
    private readonly owner: DependencyOwner & { readonly env: Environment },
  ) {
    this.subscription = owner.resources.subscribe(ListenerType, name, owner);
    const { runtime } = owner.env;
    if (!runtime) return;
    this.runtimeWait = runtime.follow(() => {
      if (!runtime.settled) return;
      this.runtimeWait?.cancel();
      owner.changed();
    });
  }

  get name(): string {
    return this.subscription.name;
  }

  /** Reading is what asks for a Listener's configs, so that one response's changes are taken together. */
  read(): Found {
    const { subscription, owner } = this;
    const { value } = subscription;
    if (value?.discovery ?? value?.http?.filters.some(filter => filter.discovery)) {
      // A connection manager that was discovered may have filters to discover in turn.
      this.stages ??= [MANAGER_GAP, filterGaps()].map(gaps => new Completion(gaps, owner));
    }
    let found: Found = value ?? subscription.error;
    for (const stage of this.stages ?? []) found = stage.complete(found);
    // Envoy takes no request until its runtime layers have loaded.
    return owner.env.runtime?.settled === false && !(found instanceof XdsError) ? undefined : found;
  }

  cancel(): void {
    this.runtimeWait?.cancel();
    for (const stage of this.stages ?? []) stage.complete(undefined);
    this.subscription.cancel();
  }
}

/** The connection manager of one filter chain, with the configs of its filters filled in. */
export class DiscoveredFilters {
  private readonly completion: Completion;

  /** `listener` stands for the chain, and has that manager as its own. */
  constructor(
    private readonly listener: Listener,
    owner: DependencyOwner,
  ) {
    this.completion = new Completion(filterGaps(), owner);
  }

  /** Gives undefined until each config has arrived or failed. */
  read(): Listener['http'] {
    const found = this.completion.complete(this.listener);
    return found instanceof XdsError ? undefined : found?.http;
  }

  cancel(): void {
    this.completion.complete(undefined);
  }
}

const MANAGER_GAP: Gaps = {
  find: ({ discovery }) => (discovery ? [discovery] : []),
  fill(listener, configs) {
    const [config] = configs.values();
    if (config instanceof XdsError) return config;
    // What the Listener demands of a connection holds whichever manager it is given.
    const connection = listener.discovery?.connection;
    const http = config?.http;
    if (!http || !connection) return { ...listener, http };
    return { ...listener, http: { ...http, settings: { ...http.settings, connection } } };
  },
};

/** Each graph has its own, since it remembers what it last filled in. */
function filterGaps(): Gaps {
  let newest: ReadonlyMap<string, HttpFilter>;
  const latest = (): typeof newest => newest;
  return {
    find: ({ http }) => http?.filters.flatMap(filter => filter.discovery ?? []) ?? [],
    fill(listener, configs) {
      if (!listener.http) return listener;
      const filters = listener.http.filters.map((filter): HttpFilter => {
        const config = configs.get(filter.name);
        if (!config) return filter;
        if (config instanceof XdsError) return { ...filter, latest, problem: config.message };
        // One that is skipped keeps its empty type, and so does nothing.
        return { ...filter, ...config.filter, latest, disabled: filter.disabled };
      });
      newest = new Map(filters.filter(each => each.latest).map(each => [each.name, each]));
      return { ...listener, http: { ...listener.http, filters } };
    },
  };
}

/**
 * Fills one kind of gap. While a new Listener waits for its configurations, the one before it
 * serves, and goes on following its own.
 */
class Completion {
  private serving: ListenerVersion | undefined;
  private warming: ListenerVersion | undefined;

  constructor(
    private readonly gaps: Gaps,
    private readonly owner: DependencyOwner,
  ) {}

  complete(given: Found): Found {
    const listener = given instanceof XdsError ? undefined : given;
    if (listener !== (this.warming ?? this.serving)?.listener) {
      this.warming?.cancel();
      this.warming = listener && new ListenerVersion(listener, this.gaps, this.owner);
    }
    if (!listener || this.warming?.isWarm(this.serving !== undefined)) {
      this.serving?.cancel();
      this.serving = this.warming;
      this.warming = undefined;
    }
    return listener ? this.serving?.result() : given;
  }
}

/** One version of a Listener, and the subscriptions that fill its gaps. */
class ListenerVersion {
  /** Unset once a config that went into it has changed. */
  filled: Listener | XdsError | undefined;
  private readonly configs: readonly DiscoveredConfig[];

  constructor(
    readonly listener: Listener,
    private readonly gaps: Gaps,
    readonly owner: DependencyOwner,
  ) {
    this.configs = gaps.find(listener).map(wanted => new DiscoveredConfig(wanted, this));
    if (this.configs.length === 0) this.filled = listener;
  }

  /** An outage is no answer while there is something to go on serving. */
  isWarm(hasPredecessor: boolean): boolean {
    return this.configs.every(({ wanted, subscription: { value, error } }) => {
      if (value || !wanted.warms) return true;
      return error !== undefined && !(hasPredecessor && isOutage(error));
    });
  }

  result(): Listener | XdsError {
    return (this.filled ??= this.gaps.fill(
      this.listener,
      new Map(this.configs.map(config => [config.wanted.name, config.use()])),
    ));
  }

  cancel(): void {
    for (const { subscription } of this.configs) subscription.cancel();
  }
}

class DiscoveredConfig implements Subscriber<ExtensionConfig> {
  readonly subscription: Subscription<ExtensionConfig>;
  private used: ExtensionConfig | XdsError | undefined;

  constructor(
    readonly wanted: ExtensionSource,
    private readonly version: ListenerVersion,
  ) {
    const { resources } = version.owner;
    this.subscription = resources.subscribe(ExtensionConfigType, wanted.name, this, wanted.source);
  }

  objection(config: ExtensionConfig): string | undefined {
    const problem = misfit(config, this.wanted);
    return problem && `typed_config ${problem}`;
  }

  changed(): void {
    if (this.config() !== this.used) this.version.filled = undefined;
    this.version.owner.changed();
  }

  use(): ExtensionConfig | XdsError {
    return (this.used = this.config());
  }

  private config(): ExtensionConfig | XdsError {
    const { value, error } = this.subscription;
    // It may have been accepted before this filter asked for it.
    const objection = value && this.objection(value);
    const config = (objection ? undefined : value) ?? this.wanted.defaultConfig;
    if (config) return config;
    const code = objection ? 'RESOURCE_INVALID' : (error?.code ?? 'RESOURCE_UNAVAILABLE');
    const why = objection ?? error?.message ?? 'it has not arrived';
    const filter = `Filter ${quote(this.wanted.name)} of Listener ${quote(this.version.listener.name)}`;
    return new XdsError(code, `${filter} has no config and no default_config: ${why}`, {
      cause: error,
    });
  }
}
