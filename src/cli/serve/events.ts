import { kindOf, listSome, plural, quote, truncateMiddle } from '../../util/text';
import { bad, bold, dim, good, type Part, type Terminal, warn } from '../terminal';
import { clockTime, variantOf } from '../words';

const MAX_MESSAGE_LENGTH = 2000;

interface FromClient {
  readonly stream: number;
  readonly node: string;
}

export type ServeEvent =
  | { event: 'listening'; address: string; resources: number; bootstrap: object }
  | { event: 'reloaded'; added: string[]; changed: string[]; removed: string[] }
  | { event: 'refused'; error: string }
  | { event: 'unknown'; fields: readonly string[] }
  | (FromClient & { event: 'connected'; apiType: string })
  | (FromClient & { event: 'disconnected' })
  | (FromClient & {
      event: 'ack' | 'nack';
      typeUrl: string;
      version: string;
      names: readonly string[];
      removed: readonly string[];
      error?: string;
    });

export function printEvent(event: ServeEvent, asJson: boolean, terminal: Terminal): void {
  const time = new Date();
  if (asJson) return terminal.json({ time, ...event }, { oneLine: true });
  terminal.line(dim(clockTime(time)), ' ', ...describe(event));
  if (event.event !== 'listening') return;
  terminal.line();
  terminal.line(`  export GRPC_XDS_BOOTSTRAP_CONFIG='${JSON.stringify(event.bootstrap)}'`);
  terminal.line();
}

function describe(event: ServeEvent): Part[] {
  switch (event.event) {
    case 'listening':
      return [
        `serving ${plural(event.resources, 'resource')} on `,
        bold(event.address),
        ', over State of the World and Delta. For a client:',
      ];
    case 'reloaded': {
      const changes = (['added', 'changed', 'removed'] as const)
        .filter(change => event[change].length > 0)
        .map(change => `${change} ${listSome(event[change], String)}`);
      return [good('reloaded'), `: ${changes.join('; ') || 'nothing changed'}`];
    }
    case 'refused':
      return [bad('not reloaded'), `, so the last good resources stay: ${event.error}`];
    case 'unknown':
      return [warn('unknown fields are not sent'), `: ${listSome(event.fields, String)}`];
    case 'connected':
      return [clientOf(event), `connected over ${variantOf(event.apiType)}`];
    case 'disconnected':
      return [clientOf(event), 'disconnected'];
    default:
      return [
        clientOf(event),
        event.event === 'ack' ? good('ACK') : bad('NACK'),
        ` ${kindOf(event.typeUrl)} version ${event.version}`,
        event.names.length > 0 && dim(` ${listSome(event.names, quote)}`),
        event.removed.length > 0 && dim(` without ${listSome(event.removed, quote)}`),
        event.error !== undefined && `: ${truncateMiddle(event.error, MAX_MESSAGE_LENGTH)}`,
      ];
  }
}

const clientOf = ({ node, stream }: FromClient): string => `${quote(node)} #${stream} `;
