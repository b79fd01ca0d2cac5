# Writes discrete.json. Run from this folder: Rscript write_discrete.R
library(survival)
library(jsonlite)

# One subject and interval at a time, straight from the definition.
expand <- function(data, cuts, partial) {
  rows <- list()
  for (own in split(data, data$id)) {
    end <- max(own$stop)
    failed <- own$event[which.max(own$stop)] == 1
    for (k in seq_len(length(cuts) - 1)) {
      row <- own[own$start <= cuts[k] & cuts[k] < own$stop, ]
      if (nrow(row) == 1 && (failed || partial || end >= cuts[k + 1])) {
        rows[[length(rows) + 1]] <- cbind(row, k = k, y = as.numeric(failed && end <= cuts[k + 1]))
      }
    }
  }
  do.call(rbind, rows)
}

case <- function(table, terms, cuts, link, partial = FALSE, weighted = FALSE, cluster = "id") {
  data <- getExportedValue("survival", table)
  if (table == "veteran") data <- transform(data, id = seq_along(time), start = 0, stop = time, event = status)
  data$w <- if (weighted) 0.5 + data$id %% 4 / 3 else 1
  rows <- expand(data, cuts, partial)
  control <- glm.control(1e-15, 200)
  model <- function(formula) suppressWarnings(glm(as.formula(formula), binomial(link), rows, w, control = control))
  fit <- model(paste("y ~ 0 + factor(k) +", terms))
  offsets <- regmatches(terms, regexpr("offset\\(.*", terms))
  null <- model(paste(c("y ~ 0 + factor(k)", offsets), collapse = " + "))
  x <- model.matrix(fit)
  bread <- vcov(fit)
  scores <- rowsum(x * residuals(fit, "working") * weights(fit, "working"), rows[[cluster]])
  robust <- bread %*% crossprod(scores) %*% bread

  # The curve of the first row, with the delta method's standard errors.
  alphas <- seq_len(length(cuts) - 1)
  new <- cbind(diag(length(alphas)), x[rep(1, length(alphas)), -alphas])
  eta <- drop(new %*% coef(fit)) + if (is.null(fit$offset)) 0 else fit$offset[1]
  hazard <- fit$family$linkinv(eta)
  slopes <- apply(new * fit$family$mu.eta(eta) / (1 - hazard), 2, cumsum)
  cov <- if (weighted || cluster != "id") robust else bread
  list(
    table = table, terms = terms, cuts = cuts, link = link, partial = partial, weighted = weighted,
    cluster = cluster, rows = nrow(rows), events = sum(rows$y), loglik = -deviance(fit) / 2,
    loglik_null = -deviance(null) / 2, score = anova(null, fit, test = "Rao")$Rao[2],
    coef = unname(coef(fit)), se = unname(sqrt(diag(cov))), survival = unname(cumprod(1 - hazard)),
    survival_se = unname(cumprod(1 - hazard) * sqrt(rowSums((slopes %*% cov) * slopes)))
  )
}

months <- c(0, 30, 60, 90, 120, 180, 270, 400)
weeks <- c(0, 14, 35, 70, 140, 365, 1000)
cases <- list(
  logit = case("veteran", "trt + karno", months, "logit"),
  cloglog = case("veteran", "trt + karno", months, "cloglog"),
  partial_offset = case("veteran", "trt + karno + offset(age / 50)", months, "cloglog", partial = TRUE),
  weighted = case("veteran", "karno + age + trt:prior", months, "logit", weighted = TRUE),
  clustered = case("veteran", "trt + karno", months, "cloglog", cluster = "diagtime"),
  time_dependent = case("heart", "age + surgery + transplant", weeks, "logit"),
  time_dependent_weighted = case("heart", "age + transplant", weeks, "cloglog", weighted = TRUE)
)
source <- paste("glm from", R.version.string)
write_json(list(source = source, cases = cases), "discrete.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
