# Writes after.json: what R derives from a fit. Run from this folder: Rscript write_after.R
library(survival)
library(jsonlite)
invisible(Sys.setlocale("LC_COLLATE", "C"))
control <- coxph.control(eps = 1e-13, toler.chol = 1e-14, iter.max = 100)
plain <- function(data) {
  data[] <- lapply(data, function(x) if (is.factor(x)) as.character(x) else x)
  data
}
# Long results are stored at a few evenly spaced rows.
some <- function(x) {
  x <- as.matrix(x)
  at <- unique(round(seq(1, nrow(x), length.out = 6)))
  list(at = I(at - 1), values = unname(x[at, , drop = FALSE]))
}
curve <- function(s, times) {
  at <- summary(s, times = times, extend = TRUE)
  list(estimate = at$surv, se = at$std.err, lower = at$lower, upper = at$upper)
}

case <- function(data, table, formula, times, ties = "efron", weights = NULL, id = NULL) {
  data <- plain(data)
  arguments <- list(as.formula(formula), data = data, ties = ties, control = control, model = TRUE, x = TRUE)
  if (!is.null(weights)) arguments <- c(arguments, list(weights = eval(str2lang(weights), data), robust = TRUE))
  if (!is.null(id)) arguments$id <- data[[id]]
  fit <- do.call(coxph, arguments)
  kinds <- c(martingale = "martingale", deviance = "deviance", score = "score", schoenfeld = "schoenfeld",
             scaled_schoenfeld = "scaledsch", dfbeta = "dfbeta", dfbetas = "dfbetas")
  curves <- lapply(c(1, nrow(data)), function(row) {
    s <- survfit(fit, newdata = data[row, ])
    list(log = curve(s, times), loglog = curve(survfit(fit, newdata = data[row, ], conf.type = "log-log"), times),
         quantile = unname(unlist(quantile(s, 0.25))), rmst = summary(s, rmean = times[2])$table[["rmean"]])
  })
  list(
    table = table, formula = formula, ties = ties, weights = weights, id = id, times = times, curves = curves,
    residuals = lapply(kinds, function(kind) some(residuals(fit, kind))),
    # R's deviance is not defined for a subject with several events.
    by_subject = if (!is.null(id)) lapply(kinds[c(1, if (table != "cgd") 2, 3, 6)], function(kind) some(residuals(fit, kind, collapse = data[[id]]))),
    zph = sapply(c("km", "rank", "log", "identity"), function(g) unname(cox.zph(fit, g)$table), simplify = FALSE)
  )
}

cases <- list(
  veteran = case(veteran, "veteran", "Surv(time, status) ~ trt + celltype + karno", c(10, 100, 300)),
  breslow = case(veteran, "veteran", "Surv(time, status) ~ trt + karno + strata(celltype)", c(10, 100, 150), "breslow"),
  weights = case(veteran, "veteran", "Surv(time, status) ~ trt + karno + strata(prior)", c(10, 100, 300), weights = "age / 50"),
  offset = case(veteran, "veteran", "Surv(time, status) ~ trt + age + offset(-karno / 30)", c(10, 100, 300)),
  heart = case(heart, "heart", "Surv(start, stop, event) ~ age + transplant + year", c(10, 100, 1000)),
  heart_weights = case(heart, "heart", "Surv(start, stop, event) ~ age + transplant + strata(surgery)", c(10, 100, 1000),
                       weights = "1 + year / 3", id = "id"),
  cgd = case(cgd, "cgd", "Surv(tstart, tstop, status) ~ treat + age + inherit", c(50, 200, 300), id = "id")
)

veteran <- plain(veteran)
heart <- plain(heart)
heart$transplant <- as.numeric(heart$transplant)
fit <- coxph(Surv(time, status) ~ trt + karno + strata(prior), veteran, control = control)
zero <- survfit(fit, newdata = data.frame(trt = 0, karno = 0), censor = FALSE)
path <- data.frame(id = 1, start = c(0, 50, 200), stop = c(50, 200, 900), event = 0, age = 5, transplant = c(0, 1, 1), surgery = c(0, 0, 1))
moving <- coxph(Surv(start, stop, event) ~ age + transplant + strata(surgery), heart, control = control)
full <- coxph(Surv(time, status) ~ trt + celltype + karno, veteran, control = control)
ridge <- coxph(Surv(time, status) ~ ridge(trt, karno, age, theta = 30, scale = FALSE), veteran, control = control)
scaled <- coxph(Surv(time, status) ~ trt + ridge(karno, age, theta = 30), veteran, control = control)
km <- survfit(Surv(time, status) ~ trt, veteran)
cases$single <- list(
  baseline = some(cbind(zero$time, zero$cumhaz, zero$std.chaz)),
  path = curve(survfit(moving, newdata = path, id = id), c(30, 150, 800)),
  given = curve(survfit(full, newdata = veteran[1, ], start.time = 50.5), c(100, 300)),
  anova = anova(full)[-1, "Chisq"],
  trend = some(cox.zph(full)$y),
  nelson_aalen = curve(survfit(coxph(Surv(time, status) ~ 1, veteran, ties = "breslow")), c(10, 100)),
  km = curve(km, c(10, 100, 300)),
  km_at_risk = summary(km, times = c(0, 10, 100, 300))$n.risk,
  km_medians = unname(summary(km)$table[, c("median", "0.95LCL", "0.95UCL")]),
  km_weights = curve(survfit(Surv(time, status) ~ 1, veteran, weights = age / 50, robust = TRUE), c(10, 100, 300)),
  km_late = curve(survfit(Surv(start, stop, event) ~ 1, heart, robust = FALSE), c(10, 100, 1000)),
  km_cluster = curve(survfit(Surv(tstart, tstop, status) ~ 1, cgd, id = id, robust = TRUE), c(50, 200, 300)),
  log_rank = survdiff(Surv(time, status) ~ celltype, veteran)$chisq,
  log_rank_strata = survdiff(Surv(time, status) ~ celltype + strata(trt), veteran)$chisq,
  ridge = list(coef = unname(coef(ridge)), se = sqrt(diag(ridge$var)), df = sum(ridge$df)),
  ridge_scaled = list(coef = unname(coef(scaled)), se = sqrt(diag(scaled$var)))
)
write_json(list(survival = as.character(packageVersion("survival")), cases = cases),
           "after.json", auto_unbox = TRUE, digits = I(12), null = "null", na = "null")
