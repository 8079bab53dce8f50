'use strict';

const { Writer } = require('protobufjs');

const DOUBLES = { cpu: 1, mem: 2, qps: 6, eps: 7, application: 9 };
const MAPS = { utilization: 5, named: 8 };

/** An OrcaLoadReport, written by field number so that it does not depend on our own schema. */
function orcaReport(fields) {
  const writer = Writer.create();
  for (const [name, value] of Object.entries(fields)) {
    if (name in DOUBLES) writer.uint32((DOUBLES[name] << 3) | 1).double(value);
    for (const [key, number] of name in MAPS ? Object.entries(value) : []) {
      writer.uint32((MAPS[name] << 3) | 2).fork();
      writer.uint32(10).string(key).uint32(17).double(number).ldelim();
    }
  }
  return Buffer.from(writer.finish());
}

/** Has a backend end each call with this report, given as fields or as bytes. */
function reportLoad(backend, report) {
  const bytes = Buffer.isBuffer(report) ? report : orcaReport(report);
  backend.setTrailers({ 'endpoint-load-metrics-bin': bytes });
}

module.exports = { orcaReport, reportLoad };
