'use strict';

/** The load reports that each stream's client wrote, and those that a control plane read. */
class Ledger {
  #streams = new Map();

  wrote({ label, bytes }) {
    this.#stream(label).written.push(bytes);
  }

  read({ label, request }) {
    this.#stream(label).read.push(request);
  }

  /** The control plane has died, so what it has not read is lost. */
  breakStreams() {
    for (const stream of this.#streams.values()) stream.broken ||= stream.read.length > 0;
  }

  /** Streams that the running control plane has accepted. */
  get #open() {
    return [...this.#streams.values()].filter(({ broken, read }) => !broken && read.length > 0);
  }

  get openStreams() {
    return this.#open.length;
  }

  /** The most reports that wait in any open stream. */
  get backlog() {
    return Math.max(0, ...this.#open.map(({ written, read }) => written.length - read.length));
  }

  /**
   * Compares one client's reports with `made`, its calls by cluster. `decode` turns the bytes of a
   * lost report into proto-JSON.
   */
  async audit(client, made, decode) {
    const result = {
      reported: 0,
      resent: 0,
      lostCalls: 0,
      lostReports: 0,
      brokenStreams: 0,
      problems: [],
    };
    const counts = new Map([...made.keys()].map(cluster => [cluster, [0, 0, 0]]));
    const add = (total, { clusterStats = [] }) => {
      for (const { clusterName, upstreamLocalityStats = [] } of clusterStats) {
        const sums = counts.get(clusterName) ?? [0, 0, 0];
        counts.set(clusterName, sums);
        for (const load of upstreamLocalityStats) {
          sums[0] += Number(load.totalIssuedRequests ?? 0);
          sums[1] += Number(load.totalSuccessfulRequests ?? 0);
          sums[2] += Number(load.totalErrorRequests ?? 0);
          result[total] += Number(load.totalSuccessfulRequests ?? 0);
        }
      }
    };
    for (const [label, { written, read, broken }] of this.#streams) {
      if (!label.startsWith(`${client} `)) continue;
      // A stream's first message holds only the node.
      const lost = written.slice(Math.max(read.length, 1));
      for (const request of read) add('reported', request);
      for (const bytes of lost) add('lostCalls', await decode(bytes));
      result.lostReports += lost.length;
      if (broken) result.brokenStreams++;
      if (lost.length > (broken ? 1 : 0)) {
        result.problems.push(`The load stream ${label} lost ${lost.length} reports`);
      }
    }
    for (const [cluster, [issued, succeeded, errors]] of counts) {
      const calls = made.get(cluster) ?? 0;
      // grpc-js picks again for a call that met a closing connection, and each pick is reported.
      const resent = cluster.startsWith('grpc') ? errors : 0;
      result.resent += resent;
      if (issued === calls + resent && succeeded === calls) continue;
      result.problems.push(
        `${client} made ${calls} calls to ${cluster}, but reported ${issued} issued and ${succeeded} successful`,
      );
    }
    return result;
  }

  #stream(label) {
    if (!this.#streams.has(label))
      this.#streams.set(label, { written: [], read: [], broken: false });
    return this.#streams.get(label);
  }
}

module.exports = { Ledger };
