// A gateway's filter chains: which one a connection has by its SNI name, and the TLS of each.
import type { Socket } from 'node:net';
import { type SecureContext, TLSSocket } from 'node:tls';
import type { Mesh } from '../../client/mesh';
import { chooseChain, UNINSPECTED } from '../../resources/listener/chain-match';
import { chainsOf, choosesChain } from '../../resources/listener/listener';
import type { CallerTls } from '../../resources/model/http-settings';
import type { ChainMatch, SocketListener } from '../../resources/model/listener';
import type { Listener } from '../../resources/model/routes';
import type { TargetName } from '../../resources/target-name';
import { ListenerType } from '../../resources/types';
import type { Failure } from '../../routing/http-response';
import { XdsError } from '../../util/errors';
import { quote } from '../../util/text';
import type { Subscription } from '../../watchers/store/entry';
import type { HttpTargets } from '../targets';
import { TlsGuard } from './tls';

/** No chain that a gateway chooses among looks at them. */
const NO_ENDS = { remoteAddress: '', remotePort: 0, localAddress: '', localPort: 0 };
const OWN_TLS =
  "its filter chain asks for TLS; give your https server the handler's `tlsOptions()`, or set that up yourself and list envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext in `skipFilters`";

/** A chain's `matchId`, or undefined for a Listener that is served whole. */
export type ChainId = string | undefined;

export class GatewayChains {
  /** Whether the user's server takes its certificates from the Listener. */
  givesCertificates = false;
  private listener: Subscription<Listener> | undefined;
  /** It is set while the Listener has a chain for each SNI name. */
  private bySni: SocketListener | undefined;
  private readonly guards = new Map<ChainId, TlsGuard>();
  private chosen = new WeakMap<Socket, ChainId | XdsError>();
  private isClosed = false;

  constructor(
    private readonly mesh: Mesh,
    private readonly name: TargetName,
    private readonly targets: HttpTargets,
  ) {}

  /** The answer may change once the Listener has arrived. */
  choose(socket: Socket): ChainId | XdsError {
    this.follow();
    if (!this.bySni) return undefined;
    let id = this.chosen.get(socket);
    if (id === undefined) {
      id = this.chooseBy(socket instanceof TLSSocket ? socket.servername || '' : undefined);
      this.chosen.set(socket, id);
    }
    return id;
  }

  /** As `TlsGuard.check`. */
  checkTls(id: ChainId, socket: Socket, tls: CallerTls): Failure | Promise<void> | undefined {
    if (tls.isWaived || this.givesCertificates) return this.guardOf(id).check(socket, tls);
    const error = new XdsError(
      'RESOURCE_INVALID',
      `A gateway cannot serve the Listener: ${OWN_TLS}`,
    );
    return { status: 503, error };
  }

  /** Gives undefined if the chain has no certificate, and rejects if the handshake is to fail. */
  async contextFor(serverName: string): Promise<SecureContext | undefined> {
    this.follow();
    if (!this.listener?.value) await this.managerOf(undefined).catch(() => undefined);
    const id = this.chooseBy(serverName);
    if (id instanceof XdsError) throw id;
    const own = (await this.managerOf(id)).settings?.connection?.tls?.own;
    return own && !this.isClosed ? this.guardOf(id).contextFor(own) : undefined;
  }

  close(): void {
    this.isClosed = true;
    this.listener?.cancel();
    for (const guard of this.guards.values()) guard.close();
  }

  private managerOf(id: ChainId): Promise<NonNullable<Listener['http']>> {
    return new Promise((resolve, reject) => {
      this.targets.manager(id, http => (http instanceof XdsError ? reject(http) : resolve(http)));
    });
  }

  /** `serverName` is undefined for a connection in plaintext. */
  private chooseBy(serverName: string | undefined): ChainId | XdsError {
    const { bySni } = this;
    if (!bySni) return undefined;
    const isSeen =
      serverName !== undefined && bySni.inspection?.filters.some(f => f.kind === 'tls');
    const inspected = isSeen
      ? { ...UNINSPECTED, serverName: serverName.toLowerCase(), transportProtocol: 'tls' as const }
      : UNINSPECTED;
    const caller = serverName ? `the SNI name ${quote(serverName)}` : 'a caller with no SNI name';
    return (
      chooseChain(bySni, NO_ENDS, inspected)?.matchId ??
      new XdsError('NO_ROUTE', `The Listener has no filter chain for ${caller}`)
    );
  }

  private guardOf(id: ChainId): TlsGuard {
    const guard = this.guards.get(id) ?? new TlsGuard(this.mesh.certificates);
    this.guards.set(id, guard);
    return guard;
  }

  private follow(): void {
    const { mesh } = this;
    if (this.listener || this.isClosed || mesh.isClosed) return;
    try {
      const { listenerName } = mesh.provider.locate({ ...this.name, isListener: true }, undefined);
      this.listener = mesh.resources.subscribe(ListenerType, listenerName, {
        changed: this.update,
      });
      this.update();
    } catch (error) {
      // Each request finds the same fault in the Listener's name, and is answered with it.
      if (!(error instanceof XdsError)) throw error;
    }
  }

  private readonly update = (): void => {
    const socket = this.listener?.value?.socket;
    const bySni = socket && choosesChain(socket) && choosesBySni(socket) ? socket : undefined;
    if (bySni === this.bySni) return;
    this.bySni = bySni;
    this.chosen = new WeakMap();
    const ids = new Set<ChainId>(bySni ? chainsOf(bySni).map(each => each.matchId) : [undefined]);
    for (const [id, guard] of this.guards)
      if (!ids.has(id) && this.guards.delete(id)) guard.close();
    this.targets.keepChains(ids);
  };
}

function choosesBySni({ hasMatcher, choiceProblem, direction, chains }: SocketListener): boolean {
  if (hasMatcher || choiceProblem || direction === 'inbound') return false;
  return chains.every(({ match }) => !match || isBySni(match));
}

function isBySni(match: ChainMatch): boolean {
  const { destinations, applicationProtocols, directSources, sources, sourcePorts } = match;
  const lists = [destinations, applicationProtocols, directSources, sources, sourcePorts];
  return !match.destinationPort && match.sourceType === 'any' && lists.every(list => !list.length);
}
