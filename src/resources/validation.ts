import { messageOf } from '../util/errors';
import { Secret } from '../util/secret';
import type * as wire from '../wire/config';
import { FOR_GRPC, MessageReader } from '../wire/runtime';
import { asBuffer, toMilliseconds } from '../wire/scalars';
import type { PolicyTable } from './cluster/lb-policy';
import type { FilterTable } from './listener/http-filters';
import type { ConfigSource, ServerFeatures, Transport } from './model/config-source';
import type { AlpnOverrides } from './model/tls';
import type { Rules } from './profile';
import type { TlsScope } from './tls/secrets';

/** What a resource's meaning depends on, besides its bytes. */
export interface ValidationContext {
  readonly rules: Rules;
  readonly features: ServerFeatures;
  /** The id of the gRPC server that sent it. Unset if it came some other way. */
  readonly server: number | undefined;
  /** What `self` means in it. Unset for the client's ADS server. */
  readonly source?: ConfigSource;
  /** Throws if it may not name that source. Unset where resources are checked but never used. */
  readonly admit?: (transport: Transport, features: ServerFeatures) => void;
  /** It is set where resources are only checked, perhaps far from the files that they name. */
  readonly isOffline?: boolean;
  /** Set only for a resource that came over ADS. */
  readonly adsIsDelta?: boolean;
  /** Whether the client takes the place of an Istio sidecar or gateway. */
  readonly isIstioProxy?: boolean;
  readonly tls: TlsScope;
  /** What the requests of a Listener offer by ALPN if it has no filter that says. */
  readonly defaultAlpn?: AlpnOverrides | undefined;
  /** Which Listeners are a server's, by name. */
  readonly serverListenerTemplate?: string;
  readonly policies: PolicyTable;
  readonly filters: FilterTable;
}

/** A resource is invalid. The message begins with the path of the field at fault. */
export class FieldError extends Error {}

/** A setting is valid, but we lack it. It is NACKed unless `Validation.contain` catches it. */
class UnsupportedError extends FieldError {}

/** What was read, or else the setting in it that we lack, beginning with the field's path. */
export type Contained<T> =
  | { readonly value: T; readonly problem?: undefined }
  | { readonly value?: undefined; readonly problem: string };

interface DecodeOptions {
  /** Matches the paths of fields that are neither reported nor refused. */
  readonly unused?: RegExp | undefined;
  /**
   * Matches the start of a field's path, as far as the part of the message that the field would
   * fail. The caller must ask for `refused` in each such part, as `contain` does.
   */
  readonly parts?: RegExp;
}

const MAX_NESTING = 100;
const MAX_SKIPPED = 100;
const MAX_SHARED = 64;
const MAX_DURATION_MS = 315_576_000_000_000;
const DENOMINATORS = [100, 10_000, 1_000_000];
export const NONE: readonly never[] = Object.freeze([]);

/** What the resources of one response have in common: by the kind of part, and then by its key. */
export type SharedParts = Map<string, Map<string, unknown>>;

/** One resource being validated: it knows which field it is in, and what it has skipped. */
export class Validation {
  rules: Rules;
  /** What holds the value in use, if this is a new version of a resource. */
  held: { readonly value: unknown } | undefined;
  /** Without it, `shared` reads every part afresh. */
  parts: SharedParts | undefined;
  /** It is false if the same bytes might give another value later, or in another resource. */
  isRepeatable = true;
  /** How many settings have been skipped, of whatever kinds. */
  skips = 0;
  /** The first setting that is valid, and yet beyond us. It begins with the field's path. */
  unsupported: string | undefined;
  /** Counts the times that a reader has used its place in the resource, or left a note on it. */
  private ties = 0;
  private readonly path: (string | number)[] = [];
  /** The first path of each kind, keyed without its indices. */
  private skippedByKind: Map<string, string> | undefined;
  private refusedParts: Map<string, string> | undefined;
  private securitySettings: string[] | undefined;
  /** Which faults the readers that are under way would contain. */
  private containing: typeof FieldError | undefined;

  constructor(
    readonly context: ValidationContext,
    private readonly resourceName = '',
  ) {
    this.rules = context.rules;
  }

  /** The resource's name, for state that outlives its versions. */
  get resource(): string {
    this.noteUnrepeatable();
    return this.resourceName;
  }

  /** The value in use, which may have to be decoded again for this. */
  get previous(): unknown {
    if (this.held) this.noteUnrepeatable();
    return this.held?.value;
  }

  /** The unsupported field that `decode` found in the part that is being read, if it found one. */
  get refused(): string | undefined {
    return this.refusedParts?.get(this.pathTo(''));
  }

  /** It differs for two resources whenever their TLS or authorization settings do. */
  get securityId(): string | undefined {
    return this.securitySettings && new Secret(JSON.stringify(this.securitySettings)).fingerprint;
  }

  get skipped(): readonly string[] {
    return this.skippedByKind ? [...this.skippedByKind.values()] : NONE;
  }

  /** The path of a field of the message that is being read, from the top of the resource. */
  pathTo(field: string): string {
    this.ties++;
    const steps = field ? [...this.path, field] : this.path;
    return steps
      .map((step, i) => (typeof step === 'number' ? `[${step}]` : i ? `.${step}` : step))
      .join('');
  }

  /** Runs `read` with `field` added to the path. */
  within<T>(field: string | number, read: () => T): T {
    this.path.push(field);
    try {
      if (this.path.length > MAX_NESTING) this.reject('', `is nested over ${MAX_NESTING} deep`);
      return read();
    } finally {
      this.path.pop();
    }
  }

  each<M, T>(
    field: string,
    items: readonly M[],
    read: (item: M, index: number) => T,
  ): readonly T[] {
    if (items.length === 0) return NONE;
    return this.within(field, () =>
      items.map((item, index) => this.within(index, () => read(item, index))),
    );
  }

  /**
   * Reads a part once for all the resources of a response that repeat it, and gives them one value.
   * `key` must hold all that `read` looks at, and is usually its bytes as Latin-1.
   * A part that has anything to report, or rests on more than its key, is read for each resource.
   */
  shared<T>(kind: string, key: string | undefined, read: () => T): T {
    const { parts, ties } = this;
    if (!parts || key === undefined || this.refusedParts) return read();
    const scope = `${kind} ${this.path.length} ${this.rules.nacksUnsupported}`;
    const known = parts.get(scope) ?? new Map<string, unknown>();
    if (known.has(key)) return known.get(key) as T;
    const value = read();
    if (known.size >= MAX_SHARED) known.clear();
    if (this.ties === ties) parts.set(scope, known.set(key, value));
    return value;
  }

  /** Says that the value rests on more than the bytes, such as a variable or a user's code. */
  noteUnrepeatable(): void {
    this.ties++;
    this.isRepeatable = false;
  }

  /** Fails the resource. An empty `field` means the one we are in. */
  reject(field: string, problem: string): never {
    throw new FieldError(`${this.pathTo(field) || 'it'} ${problem}`);
  }

  /** Gives up on a valid setting that we lack. What contains it fails, or else the resource does. */
  refuse(field: string, problem = 'is not supported'): never {
    throw new UnsupportedError(`${this.pathTo(field) || 'it'} ${problem}`);
  }

  /** Refuses again what was contained further in, if anything was. */
  rethrow(problem: string | undefined): void {
    if (problem) throw new UnsupportedError(problem);
  }

  /** Reads a part that can fail by itself, unless the gRFCs have the whole resource NACKed. */
  contain<T>(read: () => T): Contained<T> {
    return this.catching(this.rules.nacksUnsupported ? undefined : UnsupportedError, read);
  }

  /** Contains what we lack under any rules, for a caller that decides on the NACK itself. */
  containUnsupported<T>(read: () => T): Contained<T> {
    return this.catching(UnsupportedError, read);
  }

  /** Reads a part that fails by itself even if it is invalid, since not every consumer uses it. */
  containAll<T>(read: () => T): Contained<T> {
    return this.catching(FieldError, read);
  }

  /** Reports a contained problem, which begins with a path, among the skipped settings. */
  noteFailure(problem: string, failing = 'requests'): void {
    this.skipPath(problem.replace(/ .*/s, ` (${failing} that reach it fail)`));
  }

  /** Counts a setting towards `securityId`, with the filter chain or other part that it is in. */
  noteSecurity(setting: Uint8Array | string): void {
    const text = typeof setting === 'string' ? setting : asBuffer(setting).toString('latin1');
    this.ties++;
    (this.securitySettings ??= []).push(`${this.path[0]} ${text}`);
  }

  /** Notes a valid setting that can be neither applied nor skipped, so that what needs it fails. */
  lacks(field: string, problem = 'is not supported'): void {
    const path = this.pathTo(field);
    this.unsupported ??= `${path} ${problem}`;
  }

  /** Notes a setting that has no effect here. */
  skip(field: string): void {
    // istiod sends a port's gRPC calls every route of a VirtualService, those for HTTP included.
    if (this.context.isIstioProxy && field.endsWith(FOR_GRPC)) return;
    this.skipPath(this.pathTo(field));
  }

  /** Decodes a message, and skips or refuses the fields that our schema does not read. */
  decode<M>(
    decoder: { decode(reader: MessageReader): M },
    input: Uint8Array | MessageReader,
    { unused, parts }: DecodeOptions = {},
  ): M {
    const reader = input instanceof MessageReader ? input : new MessageReader(asBuffer(input));
    let message;
    try {
      message = decoder.decode(reader);
    } catch (error) {
      this.reject('', `is not a valid protobuf message (${messageOf(error)})`);
    }
    for (const { path, problem } of reader.unread ?? NONE) {
      if (unused?.test(path)) continue;
      if (!problem) {
        this.skip(path);
        continue;
      }
      const part = parts && !this.rules.nacksUnsupported ? parts.exec(path)?.[0] : undefined;
      const message = `${this.pathTo(path)} ${problem}`;
      if (part === undefined) this.step(() => this.rethrow(message));
      else (this.refusedParts ??= new Map()).set(this.pathTo(part), message);
    }
    return message;
  }

  /** The name of another resource. */
  name(field: string, name: string): string {
    if (!name) this.reject(field, 'is required');
    if (name === '*') this.reject(field, 'is "*", which would subscribe to everything');
    return name;
  }

  /** In milliseconds. */
  duration(field: string, duration: wire.Duration | null | undefined): number | undefined {
    if (!duration) return undefined;
    const ms = toMilliseconds(duration);
    if (ms < 0 || duration.nanos < 0) this.reject(field, 'is negative');
    if (ms > MAX_DURATION_MS || duration.nanos >= 1e9) this.reject(field, 'is out of range');
    return ms;
  }

  /** A percentage as a share, from 0 to 1. */
  percent(field: string, percent: number): number {
    if (!(percent >= 0 && percent <= 100)) this.reject(field, `is ${percent}, not from 0 to 100`);
    return percent / 100;
  }

  /** From 0 to 1. An unset fraction is zero. */
  fraction(field: string, fraction: wire.FractionalPercent | null | undefined): number {
    if (!fraction) return 0;
    const denominator = DENOMINATORS[fraction.denominator];
    if (!denominator) this.reject(`${field}.denominator`, `is unknown (${fraction.denominator})`);
    return Math.min(fraction.numerator / denominator, 1);
  }

  /** Runs a step whose fault ends the validation. A subclass may note the fault and go on. */
  protected step(run: () => void): void {
    run();
  }

  protected isContained(error: unknown): boolean {
    return this.containing !== undefined && error instanceof this.containing;
  }

  private catching<T>(kind: typeof FieldError | undefined, read: () => T): Contained<T> {
    const outer = this.containing;
    if (outer !== FieldError) this.containing = kind ?? outer;
    try {
      const value = read();
      const problem = this.refused;
      return problem ? { problem } : { value };
    } catch (error) {
      if (kind && error instanceof kind) return { problem: error.message };
      throw error;
    } finally {
      this.containing = outer;
    }
  }

  private skipPath(path: string): void {
    this.ties++;
    this.skips++;
    const kind = kindOfPath(path);
    this.skippedByKind ??= new Map();
    if (this.skippedByKind.size < MAX_SKIPPED && !this.skippedByKind.has(kind)) {
      this.skippedByKind.set(kind, path);
    }
  }
}

/** `routes[3].name` and `routes[4].name` are one kind of setting. */
export function kindOfPath(path: string): string {
  return path.replace(/\[\d+\]/g, '');
}
