// Completes a Listener with the configurations that it leaves to ECDS.
import { misfit } from '../../resources/listener/extension-config';
import type { ExtensionConfig, ExtensionSource } from '../../resources/model/extensions';
import type { HttpFilter, Listener } from '../../resources/model/routes';
import { ExtensionConfigType } from '../../resources/types';
import type { Runtime } from '../../util/environment';
import { isOutage, XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscriber, Subscription } from '../store/entry';
import type { ListenerLink, ListenerOwner } from './extensions';

export function warmListener(plain: ListenerLink, owner: ListenerOwner): ListenerLink {
  // A connection manager that was discovered may have filters to discover in turn.
  const link = new Completion(new Completion(plain, MANAGER, owner), filterGaps(), owner);
  return owner.env.runtime ? afterRuntime(link, owner.env.runtime, owner) : link;
}

/** Envoy takes no request until its runtime layers have loaded. */
function afterRuntime(link: ListenerLink, runtime: Runtime, owner: ListenerOwner): ListenerLink {
  const wait = runtime.follow(() => {
    if (!runtime.settled) return;
    wait.cancel();
    owner.changed();
  });
  return {
    get value() {
      // Read even so, since that is what asks for its filters.
      const { value } = link;
      return runtime.settled ? value : undefined;
    },
    get error() {
      return link.value ? undefined : link.error;
    },
    cancel() {
      wait.cancel();
      link.cancel();
    },
  };
}

/** Each filter's configuration or the reason that it has none, by name. */
type Configs = ReadonlyMap<string, ExtensionConfig | XdsError>;

/** One kind of gap in a Listener. */
interface Gaps {
  find(listener: Listener): readonly ExtensionSource[];
  fill(listener: Listener, configs: Configs): Listener | XdsError;
}

const MANAGER: Gaps = {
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

/** One for each target, since it remembers what it last filled in. */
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
 * Fills the gaps of the Listeners that `inner` gives. While a new one waits for its configurations,
 * the one before it serves, and goes on following its own.
 */
class Completion implements ListenerLink {
  private serving: Version | undefined;
  private warming: Version | undefined;

  constructor(
    private readonly inner: ListenerLink,
    private readonly gaps: Gaps,
    private readonly owner: ListenerOwner,
  ) {}

  get value(): Listener | undefined {
    const result = this.refresh();
    return result instanceof XdsError ? undefined : result;
  }

  get error(): XdsError | undefined {
    const result = this.refresh();
    if (result instanceof XdsError) return result;
    return this.warming ? undefined : this.inner.error;
  }

  cancel(): void {
    this.serving?.cancel();
    this.warming?.cancel();
    this.inner.cancel();
  }

  /** Runs when read, so that all the changes of one response are taken together. */
  private refresh(): Listener | XdsError | undefined {
    const listener = this.inner.value;
    if (listener !== (this.warming ?? this.serving)?.listener) {
      this.warming?.cancel();
      this.warming = listener && new Version(listener, this.gaps, this.owner);
    }
    if (!listener || this.warming?.isWarm(this.serving !== undefined)) {
      this.serving?.cancel();
      this.serving = this.warming;
      this.warming = undefined;
    }
    return this.serving?.result();
  }
}

/** One version of a Listener, and the subscriptions that fill its gaps. */
class Version {
  private readonly links: readonly ConfigLink[];
  private filled: Listener | XdsError | undefined;

  constructor(
    readonly listener: Listener,
    private readonly gaps: Gaps,
    readonly owner: ListenerOwner,
  ) {
    this.links = gaps.find(listener).map(wanted => new ConfigLink(wanted, this));
    if (this.links.length === 0) this.filled = listener;
  }

  /** An outage is no answer while there is something to go on serving. */
  isWarm(hasPredecessor: boolean): boolean {
    return this.links.every(({ wanted, subscription: { value, error } }) => {
      if (value || !wanted.warms) return true;
      return error !== undefined && !(hasPredecessor && isOutage(error));
    });
  }

  result(): Listener | XdsError {
    return (this.filled ??= this.gaps.fill(
      this.listener,
      new Map(this.links.map(link => [link.wanted.name, link.use()])),
    ));
  }

  changed(isStale: boolean): void {
    if (isStale) this.filled = undefined;
    this.owner.changed();
  }

  cancel(): void {
    for (const { subscription } of this.links) subscription.cancel();
  }
}

class ConfigLink implements Subscriber<ExtensionConfig> {
  readonly subscription: Subscription<ExtensionConfig>;
  private used: ExtensionConfig | XdsError | undefined;

  constructor(
    readonly wanted: ExtensionSource,
    private readonly version: Version,
  ) {
    const { resources } = version.owner;
    this.subscription = resources.subscribe(ExtensionConfigType, wanted.name, this, wanted.source);
  }

  objection(config: ExtensionConfig): string | undefined {
    const problem = misfit(config, this.wanted);
    return problem && `typed_config ${problem}`;
  }

  changed(): void {
    this.version.changed(this.config() !== this.used);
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
