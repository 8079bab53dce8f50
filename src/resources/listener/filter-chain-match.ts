// Which connections a filter chain takes.
import { isIP } from 'node:net';
import { bitsOf, FAMILY_LENGTH } from '../../util/ip-bits';
import { quote } from '../../util/text';
import type * as wire from '../../wire/config';
import type { ChainMatch } from '../model/listener';
import type { Validation } from '../validation';

type Message = NonNullable<wire.FilterChain['filterChainMatch']>;

const SOURCE_TYPES = ['any', 'local', 'external'] as const;
const MAX_COMBINATIONS = 100_000;

/**
 * Reads the matches of one Listener, of which no two may describe the same connection equally well.
 */
export class MatchReader {
  static readonly ANY: ChainMatch = {
    destinationPort: undefined,
    destinations: [],
    serverNames: [],
    transportProtocol: '',
    applicationProtocols: [],
    directSources: [],
    sourceType: 'any',
    sources: [],
    sourcePorts: [],
  };

  /** The chain that has each combination of single values. */
  private readonly owners = new Map<string, string>();
  /**
   * Each value is replaced by a number, so that a long one is not copied into every combination.
   */
  private readonly ids = new Map<string | number, number>();

  /** gRPC leaves out a chain that only an inspector could choose, as if it were not there. */
  constructor(
    private readonly check: Validation,
    private readonly dropsInspected: boolean,
  ) {}

  /** Gives undefined for a chain that is left out. */
  read(message: Message | null | undefined, owner: string): ChainMatch | undefined {
    const check: Validation = this.check;
    const { serverNames = [], applicationProtocols = [], transportProtocol = '' } = message ?? {};
    const port = message?.destinationPort?.value;
    const match: ChainMatch = {
      destinationPort: port,
      destinations: this.ranges('prefix_ranges', message?.prefixRanges),
      serverNames: check.each('server_names', serverNames, name =>
        !this.dropsInspected && name.includes('*') && !name.startsWith('*.')
          ? check.reject('', `is ${quote(name)}, but a wildcard must be a whole first label`)
          : name.toLowerCase().replace(/^\*(?=\.)/, ''),
      ),
      transportProtocol,
      applicationProtocols,
      directSources: this.ranges('direct_source_prefix_ranges', message?.directSourcePrefixRanges),
      sourceType:
        SOURCE_TYPES[message?.sourceType ?? 0] ?? check.reject('source_type', 'is unknown'),
      sources: this.ranges('source_prefix_ranges', message?.sourcePrefixRanges),
      sourcePorts: check.each('source_ports', message?.sourcePorts ?? [], source =>
        source > 0 && source <= 65535 ? source : check.reject('', `is ${source}, not a port`),
      ),
    };
    this.claim(owner, [
      [port ?? ''],
      match.destinations,
      match.serverNames,
      [transportProtocol],
      applicationProtocols,
      match.directSources,
      [match.sourceType],
      match.sources,
      match.sourcePorts,
    ]);
    const needsInspector =
      serverNames.length + applicationProtocols.length > 0 ||
      !['', 'raw_buffer'].includes(transportProtocol);
    return needsInspector && this.dropsInspected ? undefined : match;
  }

  private ranges(field: string, ranges: Message['prefixRanges'] = []): readonly string[] {
    return this.check.each(field, ranges, ({ addressPrefix: ip, prefixLen }) => {
      if (!isIP(ip)) this.check.reject('address_prefix', `is ${quote(ip)}, not an IP address`);
      return bitsOf(ip).slice(0, FAMILY_LENGTH + (prefixLen?.value ?? 0));
    });
  }

  private claim(owner: string, fields: readonly (readonly (string | number)[])[]): void {
    const { owners, ids, check } = this;
    const count = fields.reduce((product, values) => product * (values.length || 1), 1);
    if (owners.size + count > MAX_COMBINATIONS) {
      check.reject('', `takes the Listener over the limit of ${MAX_COMBINATIONS} combinations`);
    }
    let keys = [''];
    for (const values of fields) {
      for (const value of values) if (!ids.has(value)) ids.set(value, ids.size);
      const parts = values.length > 0 ? values.map(value => ids.get(value)) : ['*'];
      keys = keys.flatMap(key => parts.map(part => `${key} ${part}`));
    }
    for (const key of keys) {
      const other = owners.get(key);
      if (other === owner) check.reject('', 'lists a value twice');
      if (other) check.reject('', `duplicates a match of ${other}`);
      owners.set(key, owner);
    }
  }
}
